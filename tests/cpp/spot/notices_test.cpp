#include "spot/notices.h"

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

using Kind = Notice::Kind;

constexpr time_t new_year = 1'546'300'800;  // 1 Jan 2019 00:00:00 GMT

/// The deadline in seconds from the new year, or -1 if there is no notice.
int64_t deadline_in(Kind topic, const std::string& body) {
  const auto now = WallClock::from_time_t(new_year);
  const auto notice = read_notice(topic, body, now, std::chrono::seconds(30));
  return notice ? WallClock::to_time_t(notice->deadline.value_or(now)) - new_year : -1;
}

TEST(Notices, AnInterruptionHasItsStatedTimeOrElseTheUsualLead) {
  const auto deadline = [](const char* body) { return deadline_in(Kind::Interruption, body); };
  EXPECT_EQ(deadline(R"({"action":"stop","time":"2019-01-01T00:01:50Z"})"), 110);
  EXPECT_EQ(deadline(R"({"action":"terminate","time":"soon"})"), 120);
  EXPECT_EQ(deadline(R"({"action":"terminate","time":"9999-01-01T00:00:00Z"})"), 120);
  EXPECT_EQ(deadline(R"({"action":"hibernate"})"), 0);
}

TEST(Notices, MaintenanceCountsOnlyWhenItIsImminentAndStillOn) {
  const auto deadline = [](const std::string& events) {
    return deadline_in(Kind::Maintenance, "[" + events + "]");
  };
  const std::string soon = R"({"State":"active","NotBefore":"1 Jan 2019 00:04:00 GMT"})";
  const std::string later = R"({"State":"active","NotBefore":"21 Jan 2019 09:00:43 GMT"})";
  EXPECT_EQ(deadline(""), -1);
  EXPECT_EQ(deadline(later), -1);
  EXPECT_EQ(deadline(later + "," + soon), 240);
  EXPECT_EQ(deadline(R"({"State":"canceled","NotBefore":"01 Jan 2019 00:04:00 GMT"})"), -1);
  EXPECT_EQ(deadline(R"({"State":"completed","NotBefore":"01 Jan 2019 00:04:00 GMT"})"), -1);
  EXPECT_EQ(
      deadline(R"({"NotBefore":"3 Dec 2018 00:00:00 GMT","NotAfter":"4 Dec 2018 00:00:00 GMT"})"),
      -1);
}

TEST(Notices, OnlyALifecycleStateThatEndsTheInstanceCounts) {
  EXPECT_EQ(deadline_in(Kind::Termination, "Terminated\n"), 30);
  EXPECT_EQ(deadline_in(Kind::Termination, "Warmed:Stopped"), 30);
  EXPECT_EQ(deadline_in(Kind::Termination, "InService"), -1);
  EXPECT_EQ(deadline_in(Kind::Termination, "Standby"), -1);
}

TEST(Notices, ABodyThatIsNoNoticeIsAnErrorAndNeverAStop) {
  for (const Kind topic : {Kind::Interruption, Kind::Rebalance, Kind::Maintenance}) {
    for (const char* body : {"<html>", "{}", "[1]", "null"}) {
      EXPECT_THROW(deadline_in(topic, body), Error) << body;
    }
  }
}

}  // namespace
}  // namespace dlrt::test
