#include <array>
#include <map>
#include <set>

#include "rules.h"
#include "support/report.h"

namespace dlrt::doctor {
namespace {

constexpr size_t most_links = 8;

std::string group_of(const Facts& node) {
  const std::vector<std::string> groups = node["facts"]["metadata"]["security_groups"].texts();
  return groups.empty() ? "GROUP_ID" : shell_word(groups.front());
}

/// EFA needs the same rule outbound.
std::string opening(const Facts& from, const Facts& to) {
  return fmt::format(
      "aws ec2 authorize-security-group-ingress --group-id {0} --protocol all --source-group {1}; "
      "aws ec2 authorize-security-group-egress --group-id {1} --protocol all --source-group {0}",
      group_of(to), group_of(from));
}

void judge_links(const Facts& job, Findings& findings) {
  const std::vector<Facts> nodes = job["nodes"].items();
  const std::vector<Facts> links = job["links"].items();
  for (size_t i = 0; i < std::min(links.size(), most_links); ++i) {
    const Facts& link = links[i];
    const Facts& from = nodes.at(link["from"].count());
    const Facts& to = nodes.at(link["to"].count());
    const bool is_master = link["is_master_port"].holds();
    std::string seen = fmt::format("{} cannot reach {} on {} port {}: {}.", from["name"].text(),
                                   to["name"].text(), is_master ? "the master" : "the ephemeral",
                                   link["port"].count(), link["error"].text());
    if (i + 1 == most_links && links.size() > most_links)
      seen += fmt::format(" {} more links fail too.", links.size() - most_links);
    if (is_master) {
      findings.warning("peers-master-port", seen,
                       "The job cannot start if that node is chosen as the master (rank 0).",
                       opening(from, to));
    } else {
      findings.failure("peers-ephemeral-port", seen,
                       "NCCL and Gloo listen on ports that the kernel picks, so the first "
                       "collective will hang. The security group lacks a "
                       "rule that allows all traffic from the group itself. If it has one, look at "
                       "the host's firewall and the subnet's ACL.",
                       opening(from, to));
    }
  }
}

void judge_versions(const Facts& job, Findings& findings) {
  constexpr std::array<std::array<const char*, 3>, 5> versions{{{"Python", "python", "version"},
                                                                {"torch", "torch", "version"},
                                                                {"CUDA", "torch", "cuda"},
                                                                {"NCCL", "torch", "nccl"},
                                                                {"The driver", "gpu", "driver"}}};
  for (const auto& [title, part, key] : versions) {
    std::map<std::string, std::string> first_with;
    for (const Facts& node : job["nodes"].items())
      first_with.emplace(node["facts"][part][key].text(), node["name"].text());
    if (first_with.size() < 2) continue;
    std::vector<std::string> cases;
    cases.reserve(first_with.size());
    for (const auto& [version, node] : first_with)
      cases.push_back(fmt::format("{} on {}", version.empty() ? "not installed" : version, node));
    const std::string seen = fmt::format("{} is {}.", title, fmt::join(cases, ", and "));
    constexpr const char* fix = "Launch every node from the same image.";
    std::string_view(title) == "NCCL"
        ? findings.failure("peers-versions", seen,
                           "Different versions of NCCL cannot talk to each other.", fix)
        : findings.warning("peers-versions", seen,
                           "The ranks may compute different results, or fail in different ways.",
                           fix);
  }
}

}  // namespace

void judge_peers(const Facts& job, Findings& findings) {
  judge_links(job, findings);
  judge_versions(job, findings);
  const std::vector<Facts> nodes = job["nodes"].items();
  if (job["start_error"].known()) {
    findings.failure("peers-start",
                     "The ranks could not connect to each other: " + job["start_error"].text(),
                     "dlrt.init() would fail in the same way. If a rank was started but did not "
                     "join, it probably cannot reach the master port.",
                     opening(nodes.at(0), nodes.at(0)));
  } else if (job["sum_error"].known()) {
    findings.failure(
        "peers-all-reduce", "A test all-reduce failed: " + job["sum_error"].text(),
        "All ports are reachable, so the problem is in the communication backend. With EFA, the "
        "security group also needs an outbound rule that allows all traffic to itself.",
        "Run this again with NCCL_DEBUG=INFO, and run dlrt doctor on each node.");
  } else if (job["backend"].known()) {
    findings.note(
        "peers",
        fmt::format("An all-reduce on {} gives the right sum, over {} ranks on {} node(s).",
                    job["backend"].text(), job["ranks"].count(), nodes.size()),
        "To see how fast it is, run dlrt bench allreduce under the same launcher.");
  }
}

}  // namespace dlrt::doctor
