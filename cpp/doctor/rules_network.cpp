#include <algorithm>
#include <array>

#include "distributed/network.h"
#include "rules.h"
#include "support/report.h"
#include "tree.h"

namespace dlrt::doctor {
namespace {

constexpr const char* install_efa =
    "curl -O https://efa-installer.amazonaws.com/aws-efa-installer-latest.tar.gz && tar -xf "
    "aws-efa-installer-latest.tar.gz && "
    "cd aws-efa-installer && sudo ./efa_installer.sh -y";

/// The families whose main use is jobs of several nodes.
bool is_for_clusters(const Facts& host) {
  const std::string family = instance_family(host);
  return std::ranges::any_of(std::array{"p3dn", "p4d", "p5", "p6"},
                             [&](const char* each) { return family.starts_with(each); });
}

void judge_variables(const Facts& host, Findings& findings) {
  const Facts variables = host["variables"];
  if (const Facts setting = variables["NCCL_SOCKET_IFNAME"]; !setting.text().empty()) {
    const NetworkPlan plan = plan_nccl({{"NCCL_SOCKET_IFNAME", setting.text()}},
                                       host["interfaces"].texts(), std::nullopt);
    constexpr const char* fix =
        "unset NCCL_SOCKET_IFNAME  # and look in /etc/nccl.conf and ~/.nccl.conf";
    if (!plan.fault.empty())
      findings.failure("nccl-interface", plan.fault, "NCCL cannot start, even on one node.", fix);
    if (!plan.fault_across_nodes.empty()) {
      findings.warning("nccl-interface-local", "On this host, " + plan.fault_across_nodes,
                       "A multi-node job will hang at startup.", fix);
    }
  }

  constexpr std::array<std::array<const char*, 3>, 5> slow{
      {{"NCCL_P2P_DISABLE", "1",
        "It makes GPUs on the same host copy through host memory instead of NVLink."},
       {"NCCL_SHM_DISABLE", "1",
        "It makes GPUs that have no direct link communicate over the network."},
       {"NCCL_DEBUG", "TRACE", "It makes NCCL log every call."},
       {"CUDA_LAUNCH_BLOCKING", "1", "It makes the CPU wait for every kernel to finish."},
       {"PYTORCH_NO_CUDA_MEMORY_CACHING", "1",
        "It makes every tensor allocation call the CUDA driver."}}};
  for (const auto& [name, value, why] : slow) {
    if (variables[name].text() != value) continue;
    findings.warning("slow-variable", fmt::format("{}={} is set.", name, value),
                     fmt::format("This setting is meant for debugging. {}", why),
                     fmt::format("unset {}", name));
  }
  if (variables["NCCL_IB_DISABLE"].known()) {
    findings.note(
        "nccl-ib", "NCCL_IB_DISABLE is set.",
        "It has no effect on EFA, which NCCL reaches only through the aws-ofi-nccl plugin.",
        "unset NCCL_IB_DISABLE");
  }
}

void judge_efa(const Facts& host, Findings& findings) {
  const Facts efa = host["efa"];
  constexpr const char* slower =
      "NCCL will silently fall back to TCP between nodes, which is many times slower.";
  if (efa["count"].count() == 0) {
    if (!is_for_clusters(host)) return;
    findings.warning("efa-absent",
                     fmt::format("This {} has no EFA device.", host["instance_type"].text()),
                     fmt::format("{} EFA must be requested when the instance is launched.", slower),
                     "dlrt aws launch --count 2 ...  # or InterfaceType=efa in your own request");
    return;
  }
  if (!efa["has_libfabric"].holds()) {
    findings.warning("efa-libfabric", "This host has EFA, but Libfabric is not installed.", slower,
                     install_efa);
  } else if (const std::string why = efa["unused"].text(); !why.empty()) {
    findings.warning("efa-unused", "This host has EFA, but NCCL will not use it: " + why, slower,
                     why.starts_with("NCCL_")  ? "unset " + split(why).front()
                     : why.starts_with("/dev") ? "docker run --device /dev/infiniband ..."
                                               : install_efa);
  }
  for (const auto& item : host["variables"].json().items()) {
    if (!item.key().starts_with("FI_")) continue;
    findings.note("efa-variable", item.key() + " is set.",
                  "With Libfabric 1.18 and aws-ofi-nccl 1.7 or later, the plugin's own defaults "
                  "are better than setting FI_* variables by hand.",
                  "unset " + shell_word(item.key()));
  }
}

void judge_metadata(const Facts& host, Findings& findings) {
  const Facts metadata = host["metadata"];
  constexpr const char* unwarned =
      "A SpotWatcher will miss the two-minute interruption notice, and programs cannot get "
      "credentials from the instance's IAM role.";
  constexpr const char* modify =
      "aws ec2 modify-instance-metadata-options --instance-id INSTANCE_ID --http-endpoint enabled "
      "--http-put-response-hop-limit 2";
  if (!metadata.known()) {
    if (host["ec2"].holds())
      findings.warning("metadata-off",
                       "This is an EC2 instance, but AWS_EC2_METADATA_DISABLED is true.", unwarned,
                       "unset AWS_EC2_METADATA_DISABLED");
    return;
  }
  const std::string failure = metadata["failure"].text();
  if (metadata["trouble"].known() || mentions(failure, "hop limit")) {
    constexpr const char* seen =
        "The metadata service does not answer IMDSv2 token requests. This usually happens in a "
        "container when the instance's hop limit is 1.";
    failure.empty()
        ? findings.warning(
              "metadata-hop-limit", seen,
              "Every client waits for the request to time out, and then falls back to IMDSv1.",
              modify)
        : findings.failure("metadata-hop-limit", seen, unwarned, modify);
  } else if (!failure.empty()) {
    findings.failure("metadata-unreachable",
                     fmt::format("The metadata service at {} cannot be read: {}",
                                 metadata["address"].text(), failure),
                     unwarned, modify);
  }
  if (!failure.empty()) return;

  if (metadata["life_cycle"].text() == "spot") {
    findings.note("spot", "This is a spot instance.",
                  "AWS can reclaim it with two minutes' notice, so give the CheckpointManager a "
                  "watcher and a mirror.",
                  "dlrt drill --lose-disk -- COMMAND");
  } else if (metadata["life_cycle"].known()) {
    findings.note("on-demand",
                  fmt::format("This instance is {}, not spot.", metadata["life_cycle"].text()),
                  "If your script passes `dlrt drill`, it can run on spot instances, which often "
                  "cost less than half.");
  }
  if (metadata["hibernates"].holds()) {
    findings.warning("hibernation", "This instance is set up to hibernate.",
                     "Hibernation starts without leaving time to save a checkpoint, and the job's "
                     "network connections do not survive it.",
                     "Launch it without hibernation, and rely on checkpoints.");
  }
  if (host["efa"]["count"].count() > 0 && !metadata["placement_group"].known()) {
    findings.note(
        "placement-group", "This instance has EFA, but is not in a placement group.",
        "The nodes of a job may be far apart in the network, which slows every all-reduce.",
        "aws ec2 create-placement-group --group-name NAME --strategy cluster  # and "
        "launch into it");
  }
}

}  // namespace

void judge_network(const Facts& host, Findings& findings) {
  judge_variables(host, findings);
  judge_efa(host, findings);
  judge_metadata(host, findings);
}

}  // namespace dlrt::doctor
