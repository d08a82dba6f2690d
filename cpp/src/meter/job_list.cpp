#include "meter/job_list.h"

#include <cmath>

namespace dlrt::meter {
namespace {

Value::Dict description_in(const ParsedLine& line) {
  Value::Dict description;
  for (const char* key : {"host", "working_directory", "slurm_job"}) {
    const bool has_text = line.contains(key) && line[key].is_string();
    description.emplace_back(key, has_text ? Value(line[key].get<std::string>()) : Value());
  }
  for (const char* key : {"pid", "ranks"})
    description.emplace_back(key, line.contains(key) ? as_count(number(line, key)) : Value());
  Value::List words;
  if (const auto command = line.find("command"); command != line.end() && command->is_array()) {
    for (const ParsedLine& word : *command) {
      if (word.is_string()) words.emplace_back(word.get<std::string>());
    }
  }
  description.emplace_back("command", words.empty() ? Value() : Value(std::move(words)));
  return description;
}

}  // namespace

void JobList::start(const ParsedLine& line) {
  const double time = number(line, "time", NAN);
  const double step = number(line, "after_step");
  if (!jobs_.empty()) {
    const auto cause = line.find("cause");
    if (cause != line.end() && *cause == "rollback") return;  // The same job goes on.
    // The last job's newest lines have been moved out of the log.
    LoggedJob& last = jobs_.back();
    last.ended = std::fmax(last.ended, time - number(line, "down_seconds", NAN));
    if (last.status == "unfinished") {
      last.status = "killed";
      last.last_step = std::max(last.last_step, step + number(line, "lost_steps"));
    }
  }
  jobs_.push_back({description_in(line), time, time, step, step});
}

void JobList::add(const ParsedLine& line) {
  const std::string event = event_of(line);
  if (event == "start") start(line);
  if (jobs_.empty()) return;
  LoggedJob& job = jobs_.back();
  job.ended = number(line, "time", job.ended);
  if (event == "metrics") return;
  job.last_step = number(line, event.empty() ? "step" : "after_step", job.last_step);
  job.status = status_after(event);
}

Value JobList::to_value() const {
  const auto time = [](double value) { return std::isfinite(value) ? Value(value) : Value(); };
  Value::List list;
  for (const LoggedJob& job : jobs_) {
    Value::Dict entry{{"started", time(job.started)},
                      {"ended", time(job.ended)},
                      {"first_step", as_count(job.first_step)},
                      {"last_step", as_count(job.last_step)},
                      {"status", job.status}};
    entry.insert(entry.end(), job.description.begin(), job.description.end());
    list.emplace_back(std::move(entry));
  }
  return list;
}

}  // namespace dlrt::meter
