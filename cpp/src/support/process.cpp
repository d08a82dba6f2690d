#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "support/file_system.h"

namespace dlrt {
namespace {

/// How long a program gets to clean up after an interrupt.
constexpr std::chrono::seconds clean_up_time{1};
constexpr size_t max_output_bytes = size_t{1} << 30;

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

pid_t spawn(std::vector<std::string>& words, std::vector<std::string>& variables,
            const Path& output, const Path& errors) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, errors.c_str(), O_WRONLY | O_CREAT, 0600);

  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int notice : {SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) sigaddset(&blocked, notice);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t child = 0;
  const int error = posix_spawnp(&child, words.front().c_str(), &files, &attributes,
                                 pointers_to(words).data(), pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::system_error(error, std::generic_category(), words.front());
  return child;
}

int await_child(pid_t child, const std::stop_token& stop) {
  std::optional<std::chrono::steady_clock::time_point> interrupted;
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(child, &status, WNOHANG)) == 0) {
    const auto now = std::chrono::steady_clock::now();
    if (!interrupted && stop.stop_requested()) {
      interrupted = now;
      kill(child, SIGINT);
    }
    if (interrupted && now - *interrupted > clean_up_time) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (ended < 0)
    throw std::system_error(errno, std::generic_category(),
                            "cannot wait for a child process (is SIGCHLD ignored?)");
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace

std::vector<std::string> current_variables() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  return variables;
}

ProgramResult run_program(std::vector<std::string> words, std::vector<std::string> variables,
                          const std::stop_token& stop) {
  const TemporaryDirectory scratch;
  const Path output = scratch.path / "output";
  const Path errors = scratch.path / "errors";
  const int code = await_child(spawn(words, variables, output, errors), stop);
  const auto disk = local_file_system();
  return {code, read_text(*disk, output, max_output_bytes),
          read_text(*disk, errors, max_output_bytes)};
}

}  // namespace dlrt
