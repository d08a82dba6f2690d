#include "comparison.h"

#include <algorithm>
#include <set>

#include "support/report.h"

namespace dlrt::doctor {
namespace {

/// Rounds within a baseline are closer than two baselines are, since a host's neighbours come and
/// go.
constexpr double least_ratio = 1.3;
/// By chance, seven rounds a side are this far apart once in 400 times.
constexpr double least_agreement = 0.95;

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// The share of all pairs of rounds in which the second is the higher.
double share_higher(const std::vector<double>& first, const std::vector<double>& second) {
  double count = 0;
  for (const double a : first)
    count += static_cast<double>(std::ranges::count_if(second, [&](double b) { return b > a; }));
  return count / static_cast<double>(first.size() * second.size());
}

std::vector<double> rounds_of(const std::string& name, const Json& measure) {
  std::vector<double> rounds = measure.at("rounds");
  require(!rounds.empty() && std::ranges::min(rounds) > 0,
          "the measurement \"{}\" is empty or has a value that is not positive. Take the baseline "
          "again.",
          name);
  return rounds;
}

}  // namespace

Json compare_baselines(const Json& first, const Json& second) {
  Json measures = Json::array();
  for (const auto& [name, measure] : first.at("measures").items()) {
    if (!second.at("measures").contains(name)) continue;
    const std::vector<double> a = rounds_of(name, measure);
    const std::vector<double> b = rounds_of(name, second["measures"][name]);
    const double ratio = median_of(b) / median_of(a);
    const bool rose = ratio >= least_ratio && share_higher(a, b) >= least_agreement;
    const bool fell = 1 / ratio >= least_ratio && share_higher(b, a) >= least_agreement;
    measures.push_back({{"name", name},
                        {"unit", measure.at("unit")},
                        {"first", median_of(a)},
                        {"second", median_of(b)},
                        {"ratio", ratio},
                        {"moved", rose || fell}});
  }

  std::set<std::string> names;
  for (const Json* baseline : {&first, &second}) {
    for (const auto& item : baseline->at("settings").items()) names.insert(item.key());
  }
  Json settings = Json::array();
  for (const std::string& name : names) {
    const Json& a = Facts(first)["settings"][name].json();
    const Json& b = Facts(second)["settings"][name].json();
    if (a != b) settings.push_back({{"name", name}, {"first", a}, {"second", b}});
  }
  return {{"measures", measures}, {"settings", settings}};
}

}  // namespace dlrt::doctor
