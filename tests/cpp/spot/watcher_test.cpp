#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "dlrt/spot.h"
#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// With this variable set, a watcher that is given no endpoint contacts nothing.
class OfflineWatcher : public ::testing::Test {
 protected:
  OfflineWatcher() { setenv("AWS_EC2_METADATA_DISABLED", "true", 1); }

  static bool is_trapped(int signal) {
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    return current.sa_handler != SIG_DFL;
  }
};

TEST_F(OfflineWatcher, SeesASignalAtOnceAndCallsBack) {
  SpotWatcher watcher;
  std::promise<Notice::Kind> called;
  watcher.on_notice([&](const Notice& notice) { called.set_value(notice.kind); });
  EXPECT_EQ(watcher.check(), Action::Continue);
  raise(SIGTERM);
  EXPECT_EQ(watcher.check(), Action::Stop);
  EXPECT_EQ(called.get_future().get(), Notice::Kind::Signal);
  watcher.close();
  EXPECT_THROW(watcher.exit(), Preempted);
}

TEST_F(OfflineWatcher, HandlersComeBackWhenTheLastOfSeveralCloses) {
  SpotWatcher first;
  SpotWatcher second;
  first.close();
  raise(SIGUSR1);
  EXPECT_FALSE(first.stopping());
  EXPECT_TRUE(second.stopping());
  second.close();
  EXPECT_FALSE(is_trapped(SIGTERM) || is_trapped(SIGUSR1));
  EXPECT_FALSE(SpotWatcher().stopping()) << "an old signal is not seen again";
}

TEST_F(OfflineWatcher, AForkedChildStillDiesOfSigterm) {
  SpotWatcher watcher;
  const pid_t child = fork();
  if (child == 0) {
    raise(SIGTERM);
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
  EXPECT_FALSE(watcher.stopping());
}

}  // namespace
}  // namespace dlrt::test
