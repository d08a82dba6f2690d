#include "checkpoint/run/resume_note.h"

#include <algorithm>
#include <array>

#include "checkpoint/format/manifest.h"
#include "checkpoint/format/shard.h"
#include "support/report.h"

namespace dlrt {
namespace {

constexpr std::array<std::string_view, 3> status_words{"ready", "pending", "interim"};

Value encode_edits(const Edits& edits) {
  Value::List list;
  for (const Edit& edit : edits) {
    Value::List fields{edit.object, edit.path};
    if (edit.value) fields.push_back(*edit.value);
    list.emplace_back(std::move(fields));
  }
  return list;
}

Edits decode_edits(const Value& list) {
  Edits edits;
  for (const Value& each : list.as<Value::List>()) {
    const auto& fields = each.as<Value::List>();
    if (fields.size() < 2) fail("it has an edit with no path");
    edits.push_back({fields[0].as<std::string>(), fields[1].as<Value::List>()});
    if (fields.size() > 2) edits.back().value = fields[2];
  }
  return edits;
}

}  // namespace

std::string encode_note(const ResumeNote& note) {
  return seal_tree(
      Value::Dict{{"status", std::string(status_words.at(static_cast<size_t>(note.status)))},
                  {"revision", note.revision},
                  {"first", note.is_first},
                  {"due", Shard::list(note.due)},
                  {"at_restore", encode_edits(note.at_restore)},
                  {"unless_evaluated", encode_edits(note.unless_evaluated)},
                  {"at_update", encode_edits(note.at_update)},
                  {"by_default", encode_edits(note.by_default)}});
}

ResumeNote decode_note(std::string_view text) {
  try {
    const Value tree = unseal_tree(text);
    const auto word = std::ranges::find(status_words, tree.at("status").as<std::string>());
    if (word == status_words.end()) fail("it has an unknown status");
    return {static_cast<ResumeNote::Status>(word - status_words.begin()),
            tree.at("revision").as<int64_t>(),
            tree.at("first").as<bool>(),
            Shard::sizes(tree.at("due")),
            decode_edits(tree.at("at_restore")),
            decode_edits(tree.at("unless_evaluated")),
            decode_edits(tree.at("at_update")),
            decode_edits(tree.at("by_default"))};
  } catch (const Error& error) {
    throw CorruptionError(error.what());
  }
}

}  // namespace dlrt
