#include "rules.h"
#include "support/report.h"

namespace dlrt::doctor {
namespace {

std::string activation_of(const Facts& environment) {
  const std::string prefix = environment["prefix"].text();
  return environment["conda"].holds() ? "conda activate " + shell_word(prefix)
                                      : "source " + shell_word(prefix + "/bin/activate");
}

void judge_tensorflow(const Facts& host, const std::string& python, Findings& findings) {
  const Facts tensorflow = host["tensorflow"];
  if (tensorflow["error"].known()) {
    findings.warning(
        "tensorflow-import", "TensorFlow cannot be imported: " + tensorflow["error"].text(),
        "TensorFlow is installed in this environment, so other packages may depend on it.",
        python + " -m pip install --force-reinstall tensorflow");
  }
  if (!tensorflow["version"].known()) return;
  const std::string version = tensorflow["version"].text();
  if (host["gpu"]["driver"].known() && tensorflow["gpus"].count() == 0) {
    findings.warning("tensorflow-no-gpu", fmt::format("TensorFlow {} sees no GPU.", version),
                     "TensorFlow will silently train on the CPU.",
                     python + " -m pip install 'tensorflow[and-cuda]'");
  }
  findings.note("tensorflow-switches",
                fmt::format("TensorFlow {} sees {} GPU(s). Its precision policy is {}, and XLA's "
                            "auto-clustering is {}.",
                            version, tensorflow["gpus"].count(), tensorflow["policy"].text(),
                            tensorflow["xla"].holds() ? "on" : "off"),
                "On a GPU, keras.mixed_precision.set_global_policy(\"mixed_float16\") and XLA can "
                "each speed up training.",
                tensorflow["xla"].holds() ? "" : "export TF_XLA_FLAGS=--tf_xla_auto_jit=2");
}

}  // namespace

void judge_frameworks(const Facts& host, Findings& findings) {
  const std::string python = shell_word(host["python"]["executable"].text());
  std::string to_torch = python + " -m pip install torch";
  for (const Facts& environment : host["environments"].items()) {
    if (environment["prefix"].text() == host["python"]["prefix"].text()) continue;
    std::vector<std::string> holds;
    for (const char* name : {"torch", "tensorflow"}) {
      if (environment[name].known())
        holds.push_back(fmt::format("{} {}", name, environment[name].text()));
    }
    if (environment["torch"].known()) to_torch = activation_of(environment);
    findings.note(
        "other-environment",
        fmt::format("{} has {}.", environment["prefix"].text(), fmt::join(holds, " and ")),
        fmt::format("The active environment is {}, and only that one was checked.",
                    host["python"]["prefix"].text()),
        activation_of(environment));
  }

  if (const Facts error = host["torch"]["error"]; error.known()) {
    findings.failure("torch-import", "torch cannot be imported: " + error.text(),
                     "Nothing can train in this environment.",
                     error.text().starts_with("ModuleNotFoundError: No module named 'torch'")
                         ? to_torch
                         : python + " -m pip install --force-reinstall torch");
  } else if (const Facts broken = host["dlrt"]["error"]; broken.known()) {
    findings.failure(
        "dlrt-import", "dlrt cannot be imported: " + broken.text(),
        "dlrt must be rebuilt when torch's minor version or the system libraries change.",
        host["dlrt"]["rebuild"].text());
  }
  judge_tensorflow(host, python, findings);
}

}  // namespace dlrt::doctor
