#include "storage/s3_client.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "storage/stores.h"
#include "support/interrupt.h"
#include "support/report.h"
#include "support/signals.h"

namespace dlrt {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {
    if (number < 0) throw std::system_error(errno, std::generic_category(), "the S3 client");
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

namespace {

constexpr int control_descriptor = 3;
constexpr int poll_milliseconds = 20;
/// The working directory comes off the path, so that no file of the user's shadows a module.
constexpr const char* helper_script =
    "import sys; sys.path[:] = filter(None, sys.path); import _dlrt_tools.s3.__main__";

struct HelperDied : std::exception {};

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

/// One call's socket. `control` shows the helper's death even if a fork holds the other end.
class Line {
 public:
  Line(Descriptor own, int control, std::stop_token stop)
      : own_(std::move(own)), control_(control), stop_(std::move(stop)) {}
  Line(const Line&) = delete;
  ~Line() { shutdown(own_.get(), SHUT_RDWR); }  // A fork's copy would keep it open.

  void send(const S3Client::Message& message) {
    const std::string head = message.head.dump();
    send_number(message.blobs.size() + 1);
    send_blob(head);
    for (const std::string& blob : message.blobs) send_blob(blob);
    try {
      for (size_t left = message.stream_bytes; left > 0;) {
        const std::span<const std::byte> bytes = message.stream_out();
        send_bytes(bytes.data(), bytes.size());
        left -= bytes.size();
      }
    } catch (const HelperDied&) {
      return;  // It may have hung up behind an error, which `receive` then reads.
    }
  }

  S3Client::Message receive(std::span<std::byte> stream) {
    while (const uint64_t bytes = receive_number()) {
      if (bytes > stream.size()) fail<CheckpointError>("S3 sent more bytes than were asked for");
      receive_bytes(stream.data(), bytes);
      stream = stream.subspan(bytes);
    }
    const uint64_t count = receive_number();
    S3Client::Message message{nlohmann::json::parse(receive_blob())};
    while (message.blobs.size() + 1 < count) message.blobs.push_back(receive_blob());
    return message;
  }

 private:
  void send_number(uint64_t number) { send_bytes(&number, sizeof number); }
  void send_blob(const std::string& blob) {
    send_number(blob.size());
    send_bytes(blob.data(), blob.size());
  }
  uint64_t receive_number() {
    uint64_t number = 0;
    receive_bytes(&number, sizeof number);
    return number;
  }
  std::string receive_blob() {
    std::string blob(receive_number(), '\0');
    receive_bytes(blob.data(), blob.size());
    return blob;
  }

  void send_bytes(const void* data, size_t bytes) {
    for (size_t done = 0; done < bytes;)
      done += advance(POLLOUT, ::send(own_.get(), static_cast<const char*>(data) + done,
                                      bytes - done, MSG_NOSIGNAL | MSG_DONTWAIT));
  }
  void receive_bytes(void* data, size_t bytes) {
    for (size_t done = 0; done < bytes;)
      done += advance(
          POLLIN, recv(own_.get(), static_cast<char*>(data) + done, bytes - done, MSG_DONTWAIT));
  }

  /// The bytes that a call has moved. If it would have blocked, this waits a while.
  size_t advance(short event, ssize_t moved) {
    if (moved > 0 && !stop_.stop_requested()) return static_cast<size_t>(moved);
    if (stop_.stop_requested())
      fail<CheckpointError>("the request was cancelled before S3 answered");
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) throw HelperDied();
    std::array watched{pollfd{own_.get(), event, 0}, pollfd{control_, POLLIN, 0}};
    if (poll(watched.data(), watched.size(), poll_milliseconds) <= 0) check_interrupt();
    if (watched[0].revents == 0 && watched[1].revents != 0) throw HelperDied();
    return 0;
  }

  Descriptor own_;
  int control_;
  std::stop_token stop_;
};

struct Registry {
  std::mutex mutex;
  std::string python = DLRT_BUILD_PYTHON;
  std::vector<std::string> settings;
  std::shared_ptr<S3Client> client;
};

Registry& s3_registry() {
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

class S3Client::Helper {
 public:
  Helper(const std::string& python, std::vector<std::string> variables)
      : Helper(python, std::move(variables), socket_pair()) {}
  Helper(const Helper&) = delete;
  ~Helper() {
    if (!is_ours()) return;
    shutdown(control_.get(), SHUT_RDWR);
    TEMP_FAILURE_RETRY(waitpid(process_, nullptr, 0));
  }

  bool is_ours() const { return getpid() == owner_; }  ///< And not a forked parent's.

  Message call(const Message& request, const std::stop_token& stop) {
    auto [own, other] = socket_pair();
    constexpr int buffer_bytes =
        4 << 20;  // Fewer switches between the processes. The kernel caps it.
    for (const int end : {own.get(), other.get()})
      setsockopt(end, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
    hand_over(std::move(other));
    Line line(std::move(own), control_.get(), stop);
    line.send(request);
    return line.receive(request.stream_in);
  }

  /// The last line of its stderr.
  std::string last_words() const {
    std::string text(4096, '\0');
    const off_t end = lseek(errors_.get(), 0, SEEK_END);
    text.resize(std::max<ssize_t>(
        pread(errors_.get(), text.data(), text.size(), std::max<off_t>(end - std::ssize(text), 0)),
        0));
    text.resize(text.find_last_not_of(" \n") + 1);
    return text.substr(text.rfind('\n') + 1);
  }

 private:
  /// It gets a session of its own, and blocks the signals of a preemption: those reach a job's
  /// every process just when the upload matters most.
  Helper(const std::string& python, std::vector<std::string> variables,
         std::pair<Descriptor, Descriptor> ends)
      : control_(std::move(ends.first)), errors_(memfd_create("dlrt-s3-errors", MFD_CLOEXEC)) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, errors_.get(), STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&files, ends.second.get(), control_descriptor);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int each : shielded_signals) sigaddset(&blocked, each);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);
    std::vector<std::string> words{python, "-c", helper_script, std::to_string(owner_)};
    const int error = posix_spawnp(&process_, python.c_str(), &files, &attributes,
                                   pointers_to(words).data(), pointers_to(variables).data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) {
      fail<Unwritable>(
          "cannot start the S3 client with {}: {}. Set DLRT_PYTHON to a Python that has dlrt "
          "installed.",
          python, std::generic_category().message(error));
    }
  }

  void hand_over(Descriptor end) const {
    char byte = 0;
    iovec data{&byte, 1};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> space{};
    const msghdr message{.msg_iov = &data,
                         .msg_iovlen = 1,
                         .msg_control = space.data(),
                         .msg_controllen = space.size()};
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = end.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    if (TEMP_FAILURE_RETRY(sendmsg(control_.get(), &message, MSG_NOSIGNAL)) != 1)
      throw HelperDied();
  }

  const pid_t owner_ = getpid();
  Descriptor control_;
  Descriptor errors_;
  pid_t process_ = 0;
};

void set_s3_python(const Path& python) {
  const std::scoped_lock lock(s3_registry().mutex);
  s3_registry().python = python;
}

std::shared_ptr<S3Client> S3Client::current() {
  Registry& registry = s3_registry();
  const std::scoped_lock lock(registry.mutex);
  const char* chosen = std::getenv("DLRT_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : registry.python;
  std::vector<std::string> variables;
  std::vector<std::string> settings{python, std::to_string(getpid())};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string& text = variables.emplace_back(*entry);
    const std::string name = text.substr(0, text.find('='));
    if (name.starts_with("AWS_") || name.ends_with("_proxy") || name.ends_with("_PROXY") ||
        name == "HOME")
      settings.push_back(text);
  }
  if (std::exchange(registry.settings, settings) != settings)
    registry.client = std::make_shared<S3Client>(python, std::move(variables));
  return registry.client;
}

S3Client::~S3Client() = default;

std::shared_ptr<S3Client::Helper> S3Client::helper(const Helper* dead) {
  const std::scoped_lock lock(mutex_);
  if (!helper_ || helper_.get() == dead || !helper_->is_ours())
    helper_ = std::make_shared<Helper>(python_, variables_);
  return helper_;
}

S3Client::Message S3Client::call(const Message& request, const std::stop_token& stop) {
  // Any request but a stream may be repeated: a conditional write then fails, as if another job had
  // won.
  std::shared_ptr<Helper> used;
  for (const bool is_last_try : {false, true}) {
    used = helper(used.get());
    try {
      Message reply = used->call(request, stop);
      for (const std::string warning : reply.head.at("warnings")) send_warning(warning);
      if (!reply.head.contains("error"))
        return {.head = reply.head.at("result"),
                .blobs = std::move(reply.blobs),
                .was_repeated = is_last_try};
      const std::string error = reply.head.at("error");
      if (reply.head.at("is_lasting")) throw Unwritable(error);
      throw CheckpointError(error);
    } catch (const HelperDied&) {
      if (request.stream_out)
        fail<CheckpointError>("the S3 client's process ended during an upload");
      if (is_last_try) break;
    }
  }
  const std::string said = used->last_words();
  if (said.starts_with("ModuleNotFoundError") || said.starts_with("ImportError")) {
    fail<Unwritable>(
        "the S3 client cannot run in {}: {}. Install dlrt there with pip, or set DLRT_PYTHON to a "
        "Python that has it.",
        python_, said);
  }
  fail<CheckpointError>("the S3 client's process ended twice in a row{}{}",
                        said.empty() ? "" : ": ", said);
}

}  // namespace dlrt
