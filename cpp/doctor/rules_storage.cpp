#include "rules.h"
#include "support/report.h"

namespace dlrt::doctor {

void judge_storage(const Facts& host, Findings& findings) {
  const bool is_spot = host["metadata"]["life_cycle"].text() == "spot";
  constexpr const char* mirror = "CheckpointManager(..., mirror=\"s3://BUCKET/RUN\")";
  for (const Facts& place : host["storage"].items()) {
    const std::string path = place["path"].text();
    const std::string kind = place["kind"].text();
    const std::string free = in_units(static_cast<double>(place["free_bytes"].count()));
    const std::string seen =
        fmt::format("{} is on {} ({}), with {} free.", path, kind, place["type"].text(), free);
    if (kind == "EFS" || kind == "NFS" || kind == "Lustre") {
      findings.note("storage-shared", seen,
                    "Checkpoints there outlive the instance. It is often faster to save to a local "
                    "disk, with this as the mirror.");
    } else if (kind == "a mounted bucket") {
      findings.warning("storage-bucket", seen,
                       "A mounted bucket cannot rename a directory atomically, which committing a "
                       "checkpoint needs. Save to a local disk, and use the bucket as the mirror.",
                       mirror);
    } else if (kind == "EBS" && !is_spot) {
      findings.note("storage-ebs", seen,
                    "Checkpoints there survive stopping the instance. By default, a root volume is "
                    "deleted when the instance is terminated.",
                    mirror);
    } else if (kind == "a local disk" && !is_spot) {
      findings.note("storage-local", seen,
                    "Checkpoints there last as long as this machine's disk does.", mirror);
    } else {
      findings.warning(
          "storage-lost", seen,
          fmt::format(
              "Checkpoints there are lost with the {}, unless they have a mirror.",
              kind == "EBS"
                  ? "spot instance if the volume is deleted on termination, as is the default"
              : kind.starts_with("a container") ? "container"
                                                : "instance"),
          mirror);
    }

    if (place["free_bytes"].count(no_limit) < int64_t{10} << 30) {
      findings.warning("storage-space", fmt::format("{} has only {} free.", path, free),
                       "By default a run keeps three checkpoints while it writes a fourth. With "
                       "AdamW, each takes 12 bytes per parameter.",
                       fmt::format("df -h; du -xh --max-depth=1 {}", shell_word(path)));
    }
    if (!place["writable"].holds()) {
      findings.warning("storage-read-only", fmt::format("{} cannot be written by this user.", path),
                       "You can read a dataset from it, but you cannot save checkpoints there.",
                       fmt::format("sudo install -d -o \"$USER\" {}", shell_word(path)));
    }
  }
}

}  // namespace dlrt::doctor
