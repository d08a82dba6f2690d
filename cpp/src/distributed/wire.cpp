#include "distributed/wire.h"

#include <charconv>

#include "support/report.h"

namespace dlrt {

std::string pack(const Fields& fields) {
  std::string message;
  for (const std::string& field : fields) {
    message.append(std::to_string(field.size())).append(":").append(field);
  }
  return message;
}

Fields unpack(std::string_view message) {
  Fields fields;
  while (!message.empty()) {
    size_t size = 0;
    message.remove_prefix(std::from_chars(message.begin(), message.end(), size).ptr -
                          message.begin());
    if (!message.starts_with(':') || size >= message.size()) {
      fail(
          "another rank sent a message that this one cannot read. Check that all ranks run the "
          "same version of dlrt.");
    }
    fields.emplace_back(message.substr(1, size));
    message.remove_prefix(size + 1);
  }
  return fields;
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t most_runs = 16;
  std::vector<std::string> runs;
  size_t next = 0;
  while (next < ranks.size() && runs.size() < most_runs) {
    const int first = ranks[next++];
    int last = first;
    while (next < ranks.size() && ranks[next] == last + 1) last = ranks[next++];
    runs.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  if (next < ranks.size()) runs.push_back(fmt::format("and {} more", ranks.size() - next));
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

}  // namespace dlrt
