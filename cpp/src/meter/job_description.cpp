#include "meter/job_description.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "meter/secret_mask.h"

namespace dlrt::meter {
namespace {

/// A shell's wildcard can make a command of megabytes, and every job's is in the log.
constexpr size_t max_command_bytes = 8192;

std::vector<std::string> own_command() {
  std::vector<std::string> command, environment;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) command.push_back(word);
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry)
    environment.emplace_back(*entry);

  command = mask_secrets(command, environment);
  size_t bytes = 0;
  for (size_t index = 0; index < command.size(); ++index) {
    bytes += command[index].size() + 1;
    if (bytes <= max_command_bytes) continue;
    command.resize(index);
    command.emplace_back("...");
    break;
  }
  return command;
}

}  // namespace

double seconds_since_launch() {
  if (const char* launch = std::getenv("DLRT_LAUNCH_TIME")) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    return now.count() - std::strtod(launch, nullptr);
  }
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string start_ticks;
  for (int field = 3; field <= 22; ++field) fields >> start_ticks;
  double uptime = 0;
  std::ifstream("/proc/uptime") >> uptime;
  return uptime - std::strtod(start_ticks.c_str(), nullptr) / sysconf(_SC_CLK_TCK);
}

Line describe_job(int ranks) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  Line job{{"host", host.data()},
           {"pid", getpid()},
           {"ranks", ranks},
           {"working_directory", std::filesystem::current_path(ignored).string()}};
  if (const char* id = std::getenv("SLURM_JOB_ID")) job["slurm_job"] = id;
  job["command"] = own_command();
  return job;
}

}  // namespace dlrt::meter
