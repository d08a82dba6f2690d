#include <algorithm>
#include <cctype>
#include <string_view>
#include <vector>

#include "dlrt/retention.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr std::string_view lower_is_better[] = {
    "bpb", "bpc",  "cer", "ece", "eer", "err",  "error",      "fid", "kl",   "loss",   "lpips",
    "mae", "mape", "mse", "nll", "ppl", "rmse", "perplexity", "wer", "xent", "logloss"};
constexpr std::string_view higher_is_better[] = {
    "acc",  "accuracy", "ap",     "auc",    "auprc", "auroc", "bleu", "dice",
    "f1",   "iou",      "map",    "mcc",    "miou",  "mrr",   "ndcg", "precision",
    "psnr", "r2",       "recall", "reward", "rouge", "ssim"};
/// As in "neg_loss" or "accuracy_gap".
constexpr std::string_view turn_the_sense[] = {
    "decrease",    "delta", "diff",    "drop",  "gain",    "gap",
    "improvement", "inv",   "inverse", "minus", "neg",     "negative",
    "reduction",   "scale", "std",     "var",   "variance"};

/// "valLoss/top1" gives "valloss", "val", "loss", "top1" and "top".
std::vector<std::string> words_in(const std::string& name) {
  std::vector<std::string> words;
  for (const bool splits_finely : {false, true}) {
    unsigned char last = ' ';
    for (const unsigned char c : name) {
      const bool turns = (std::islower(last) && std::isupper(c)) ||
                         (std::isdigit(last) != 0) != (std::isdigit(c) != 0);
      if (std::isalnum(c)) {
        if (!std::isalnum(last) || (splits_finely && turns)) words.emplace_back();
        words.back() += static_cast<char>(std::tolower(c));
      }
      last = c;
    }
  }
  return words;
}

}  // namespace

Best::Mode mode_for(const std::string& metric) {
  const std::vector<std::string> words = words_in(metric);
  const auto has = [&](const auto& known) {
    return std::ranges::find_first_of(words, known) != words.end();
  };
  require(has(lower_is_better) != has(higher_is_better) && !has(turn_the_sense),
          "cannot tell from the metric name \"{}\" whether lower or higher is better. Give Best a "
          "mode of \"min\" or \"max\".",
          metric);
  return has(lower_is_better) ? Best::Mode::Min : Best::Mode::Max;
}

}  // namespace dlrt
