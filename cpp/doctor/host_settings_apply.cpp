#include <algorithm>
#include <cstring>
#include <fstream>

#include "host_settings.h"
#include "support/report.h"

namespace dlrt::doctor {
namespace {

/// What a revert needs: for each live value `[before, after]`, and the directories that were made.
constexpr const char* record_file = "/var/lib/dlrt/tune.json";

void require_within(const Tree& tree, const fs::path& path) {
  const fs::path root = fs::canonical(tree.root);
  const fs::path target = fs::weakly_canonical(tree.at(path));
  require(std::ranges::mismatch(root, target).in1 == root.end(),
          "cannot change {}: a symbolic link makes it point outside {}. Nothing was changed.",
          path.string(), root.string());
}

/// Null if there is no such file.
Json own_text(const Tree& tree, const std::string& path) {
  require_within(tree, path);
  if (!tree.has(path)) return {};
  std::string text = tree.read(path) + "\n";
  require(text.starts_with(tuning_signature),
          "cannot change {}: dlrt did not write this file. Nothing was changed. Move the file away "
          "and try again.",
          tree.at(path).string());
  return text;
}

/// Returns why it failed, or an empty text.
std::string overwrite(const fs::path& path, const std::string& text) {
  std::ofstream file(path);
  return file << text << std::flush ? "" : std::strerror(errno);
}

void replace(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  const fs::path scratch = path.string() + ".tmp";
  fs::remove(scratch);
  if (const std::string why = overwrite(scratch, text); !why.empty())
    fail("cannot write {}: {}", path.string(), why);
  fs::rename(scratch, path);
}

Json read_record(const Tree& tree) {
  require_within(tree, record_file);
  Json record = Json::parse(tree.read(record_file), nullptr, /*allow_exceptions=*/false);
  return record.is_object() ? record
                            : Json{{"live", Json::object()}, {"directories", Json::array()}};
}

Json change(const std::string& path, Json before, Json after, bool is_live) {
  return {{"path", path},
          {"before", std::move(before)},
          {"after", std::move(after)},
          {"live", is_live}};
}

Json changes_to_apply(const Tree& tree) {
  const Tuning tuning = plan_tuning(tree);
  Json changes = Json::array();
  for (const auto& [path, text] : tuning.files) {
    if (Json before = own_text(tree, path); before != text)
      changes.push_back(change(path, std::move(before), text, false));
  }
  for (const auto& [path, value] : tuning.live) {
    require_within(tree, path);
    changes.push_back(change(path, tree.read(path), value, true));
  }
  return changes;
}

Json changes_to_revert(const Tree& tree, const Json& record) {
  Json changes = Json::array();
  for (const char* path : {sysctl_file, limits_file, systemd_file, governor_file}) {
    if (Json before = own_text(tree, path); !before.is_null())
      changes.push_back(change(path, std::move(before), {}, false));
  }
  for (const auto& [path, values] : record.at("live").items()) {
    require_within(tree, path);
    // What somebody has changed since is theirs.
    if (tree.read(path) == values.at(1).get<std::string>())
      changes.push_back(change(path, values.at(1), values.at(0), true));
  }
  return changes;
}

/// Before the changes, so that a revert can follow a kill at any point.
void note_in_record(const Tree& tree, Json record, const Json& changes) {
  std::vector<fs::path> files{record_file};
  for (const Json& each : changes) {
    const std::string path = each["path"];
    if (each["live"]) {
      record["live"][path] = Json::array({each["before"], each["after"]});
    } else {
      files.emplace_back(path);
    }
  }
  for (const fs::path& file : files) {
    for (fs::path folder = file.parent_path(); !tree.has(folder); folder = folder.parent_path())
      record["directories"].push_back(folder.string());
  }
  replace(tree.at(record_file), record.dump(2) + "\n");
}

void make(const Tree& tree, Json& changes) {
  for (Json& each : changes) {
    const fs::path path = tree.at(each["path"].get<std::string>());
    if (each["after"].is_null()) {
      fs::remove(path);
    } else if (!each["live"]) {
      replace(path, each["after"]);
    } else if (const std::string why = overwrite(path, each["after"].get<std::string>() + "\n");
               !why.empty()) {
      each["error"] = why;  // As in a container.
    }
  }
}

void forget(const Tree& tree, const Json& record) {
  fs::remove(tree.at(record_file));
  std::vector<std::string> directories = record.at("directories");
  std::ranges::sort(directories, std::greater());
  for (const std::string& directory : directories) {
    require_within(tree, directory);
    std::error_code in_use;
    if (fs::is_directory(tree.at(directory), in_use)) fs::remove(tree.at(directory), in_use);
  }
}

}  // namespace

Json tune(const Tree& tree, const std::string& action) {
  require(tree.has("/etc"),
          "{} does not look like a root file system: it has no etc directory. Check --root.",
          tree.root.string());
  const Json record = read_record(tree);
  Json changes = action == "revert" ? changes_to_revert(tree, record) : changes_to_apply(tree);
  if (action == "show") return changes;
  try {
    if (action == "apply" && !changes.empty()) note_in_record(tree, record, changes);
    make(tree, changes);
    if (action == "revert") forget(tree, record);
  } catch (const std::runtime_error& error) {
    fail("{}. If this is a permission error, run: sudo \"$(command -v dlrt)\" tune --{}",
         error.what(), action);
  }
  return changes;
}

}  // namespace dlrt::doctor
