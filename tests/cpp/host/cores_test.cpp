#include "host/cores.h"

#include <fmt/format.h>

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// A made-up host with four cores of two threads each.
class EightThreads : public ::testing::Test {
 protected:
  EightThreads() {
    for (const int cpu : all) {
      root.write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu),
                 fmt::format("{},{}\n", cpu % 4, cpu % 4 + 4));
    }
  }

  TemporaryDirectory root;
  std::vector<int> all{0, 1, 2, 3, 4, 5, 6, 7};
};

TEST_F(EightThreads, SiblingsCountOnce) {
  EXPECT_EQ(usable_cores(all, root.path), 4);
  EXPECT_EQ(usable_cores({0, 4, 5}, root.path), 2);
}

TEST_F(EightThreads, TheTightestCgroupOnThePathCounts) {
  root.write("proc/self/cgroup", "0::/jobs/mine\n");
  root.write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_cores(all, root.path), 4);
  root.write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  EXPECT_EQ(usable_cores(all, root.path), 2);
  root.write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_cores(all, root.path), 1);
}

TEST_F(EightThreads, AContainersVersionOneQuotaCounts) {
  root.write("proc/self/cgroup", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_cores(all, root.path), 4);
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(usable_cores(all, root.path), 3);
}

}  // namespace
}  // namespace dlrt::test
