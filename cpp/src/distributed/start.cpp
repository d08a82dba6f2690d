#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <torch/version.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "distributed/control_plane.h"
#include "distributed/determinism.h"
#include "distributed/network.h"
#include "distributed/preflight.h"
#include "distributed/progress_exchange.h"
#include "distributed/rendezvous.h"
#include "distributed/start.h"
#include "host/cores.h"
#include "host/interfaces.h"
#include "support/device.h"
#include "support/report.h"

namespace dlrt {
namespace {

struct Membership {
  std::mutex mutex;
  World world;
  RankPlacement placement;
  std::shared_ptr<ControlPlane> job;
};

Membership& membership() {
  static auto* current = new Membership;
  return *current;
}

void enter(const World& world, const RankPlacement& placement, std::shared_ptr<ControlPlane> job) {
  const World named = job ? world : current_world();  // A rank may yet hang on its way out.
  heartbeat::join(named.rank, named.size, job ? exchange_progress(job) : nullptr);
  std::unique_lock lock(membership().mutex);
  membership().world = world;
  membership().placement = placement;
  const std::shared_ptr<ControlPlane> earlier = std::exchange(membership().job, std::move(job));
  lock.unlock();
  if (earlier) earlier->leave();
}

std::string variable_text(const char* name) {
  return variable(std::getenv, name).value_or("");
}

RankFacts describe_self(const std::string& backend, int size) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unknown);
  // srun may give each task other GPUs under the same numbers.
  const bool has_own = !variable_text("SLURM_GPUS_PER_TASK").empty() ||
                       !variable_text("SLURM_GPU_BIND").empty() ||
                       variable_text("SLURM_TRES_PER_TASK").find("gpu") != std::string::npos;
  const std::vector<int> cpus = allowed_cpus();
  return {.host = host.data(),
          .node = packed(host.data(), boot, network),
          .cpus = packed(cpus.front(), cpus.back(), cpus.size()),
          .gpu_set = packed(variable_text("CUDA_VISIBLE_DEVICES"), variable_text("NCCL_HOSTID"),
                            has_own ? variable_text("SLURM_PROCID") : ""),
          .gpus = accelerator_count(),
          .needs_gpu = backend == "nccl",
          .settings = {{"dlrt's version", DLRT_VERSION},
                       {"torch's version", TORCH_VERSION},
                       {"The backend", backend},
                       {"The number of ranks", std::to_string(size)}}};
}

struct Joined {
  RankPlacement placement;
  std::string prefix;
  std::shared_ptr<ControlPlane> job;
};

Joined join(const std::shared_ptr<KvStore>& kv_store, int rank, int size, const RankFacts& self,
            const InitOptions& options) {
  ControlPlane::Member member{
      rank, size, self.node, {}, ControlPlane::Seconds(options.timeout.value_or(default_timeout))};
  const auto judge = [&](const std::vector<std::string>& facts) {
    std::vector<RankFacts> ranks;
    for (const std::string& text : facts) {
      member.hosts.push_back(ranks.emplace_back(RankFacts::decode(text)).host);
    }
    std::vector<std::string> answers;
    for (const RankPlacement& placement : run_preflight(ranks)) {
      answers.push_back(packed(placement.local_rank, placement.gpu_rank, placement.cpu_sharers,
                               placement.nodes, placement.node_ranks, self.host));
    }
    return answers;
  };
  const Admission admission =
      join_rendezvous(*kv_store, {rank, size, member.timeout, self.encode(), judge});
  const Fields answer = unpack(admission.answer);
  if (rank != 0) member.hosts = {answer.at(5)};
  const auto number = [&](size_t i) { return std::stoi(answer.at(i)); };
  return {{number(0), number(1), number(2), number(3), number(4)},
          admission.prefix,
          std::make_shared<ControlPlane>(kv_store->within(admission.prefix + "/job"),
                                         std::move(member))};
}

void check_timeout(const InitOptions& options) {
  const double timeout = options.timeout.value_or(1);
  require(timeout > 0 && timeout <= 1e6, "timeout must be above 0 and at most 1e6 seconds, not {}",
          timeout);
}

void divide_cores(const RankPlacement& placement) {
  if (!user_chose_threads(std::getenv, "/proc/" + std::to_string(getppid()))) {
    at::set_num_threads(std::max(usable_cores(allowed_cpus(), "/") / placement.cpu_sharers, 1));
  }
}

/// Makes it the current one. With no `index`, the current one stays.
c10::Device pick_device(std::optional<int> index) {
  const auto type = at::getAccelerator();
  if (!type || accelerator_count() == 0) return c10::kCPU;
  if (index)
    at::accelerator::setDeviceIndex(static_cast<c10::DeviceIndex>(*index % accelerator_count()));
  return {*type, at::accelerator::getDeviceIndex()};
}

void apply_plan(NetworkPlan plan, const RankPlacement& placement) {
  if (placement.nodes > 1) plan.to_set.merge(plan.to_set_across_nodes);
  std::vector<std::string> changes;
  for (const auto& [name, value] : plan.to_set) {
    setenv(name.c_str(), value.c_str(), 1);
    changes.push_back(fmt::format("{}={}", name, value));
  }
  if (placement.local_rank == 0 && !changes.empty()) {
    fmt::print(stderr, "dlrt: set {}, which was unset.\n", fmt::join(changes, " and "));
  }
}

void warn_if_efa_is_unused(const NcclSettings& settings) {
  // It stays loaded, as NCCL would leave it.
  const auto can_load = [](const std::string& name) {
    return dlopen(name.c_str(), RTLD_LAZY) != nullptr;
  };
  if (const auto why = efa_unused(settings, "/", can_load)) {
    warn("this host has EFA, but NCCL will use TCP, which is many times slower: {}", *why);
  }
}

}  // namespace

std::optional<double> timeout_or_default(std::optional<double> given) {
  const std::string text = variable_text("DLRT_TIMEOUT");
  if (given || text.empty()) return given;
  double seconds = 0;
  std::istringstream stream(text);
  require(stream >> seconds && (stream >> std::ws).eof(),
          "DLRT_TIMEOUT must be a number of seconds, not \"{}\"", text);
  return seconds;
}

Started start_job(const InitOptions& options, const OpenKvStore& open_kv_store) {
  check_timeout(options);
  const std::optional<Launch> launch = read_launch(std::getenv);
  Started started{.launch = launch.value_or(Launch())};
  if (launch || options.backend) {
    const bool has_nccl = accelerator_count() > 0 && at::getAccelerator() == c10::kCUDA;
    started.backend = options.backend.value_or(has_nccl ? "nccl" : "gloo");
    require(started.backend == "nccl" || started.backend == "gloo",
            "backend must be \"nccl\" or \"gloo\", not \"{}\"", started.backend);
  }
  const auto [rank, size, local_rank, host, port, has_store] = started.launch;
  if (options.deterministic) make_deterministic();
  RankFacts self = describe_self(started.backend, size);
  self.settings["deterministic"] = options.deterministic ? "on" : "off";
  if (size == 1) {
    run_preflight({self});
    divide_cores({});
    started.world.device = pick_device(std::nullopt);
    enter(started.world, {}, nullptr);
    return started;
  }

  const std::shared_ptr<KvStore> kv_store =
      open_kv_store(started.launch, options.timeout.value_or(default_timeout));
  const NcclSettings settings = read_nccl_settings(std::getenv, "/");
  const NetworkPlan plan = self.needs_gpu
                               ? plan_nccl(settings, running_interfaces(), interface_towards(host))
                               : plan_gloo(variable(std::getenv, "GLOO_SOCKET_IFNAME"),
                                           running_interfaces(), interface_towards(host));
  self.fault = plan.fault;
  self.fault_across_nodes = plan.fault_across_nodes;
  self.settings.insert(plan.must_match.begin(), plan.must_match.end());

  Joined joined = join(kv_store, rank, size, self, options);
  const RankPlacement& placement = joined.placement;
  apply_plan(plan, placement);
  if (self.needs_gpu && placement.nodes > 1 && placement.local_rank == 0)
    warn_if_efa_is_unused(settings);
  divide_cores(placement);
  started.prefix = joined.prefix + "/group";
  started.world = {rank, size, local_rank.value_or(placement.local_rank),
                   pick_device(placement.gpu_rank)};
  enter(started.world, placement, std::move(joined.job));
  return started;
}

void adopt_job(const std::shared_ptr<KvStore>& kv_store, int rank, int size,
               std::optional<double> timeout) {
  const InitOptions options{.timeout = timeout};
  check_timeout(options);
  Joined joined =
      size > 1 ? join(kv_store, rank, size, describe_self("", size), options) : Joined();
  enter({rank, size, joined.placement.local_rank}, joined.placement, std::move(joined.job));
}

std::optional<std::string> ask_ranks(KvStore& kv_store, int rank, int size, const std::string& text,
                                     const Verdict& verdict, double seconds) {
  const auto judge = [&](const std::vector<std::string>& texts) {
    return std::vector<std::string>(size, verdict(texts));
  };
  try {
    return join_rendezvous(kv_store, {rank, size, ControlPlane::Seconds(seconds), text, judge})
        .answer;
  } catch (const PeerError&) {
    return std::nullopt;
  }
}

World take_over() {
  Membership& current = membership();
  const std::scoped_lock lock(current.mutex);
  divide_cores(current.placement);
  const bool has_chosen = !devices_in_use().empty();
  current.world.device =
      pick_device(has_chosen ? std::nullopt : std::optional(current.placement.gpu_rank));
  return current.world;
}

int ranks_on_node() {
  const std::scoped_lock lock(membership().mutex);
  if (membership().job) return membership().placement.node_ranks;
  int ranks = 1;
  std::istringstream(variable_text("LOCAL_WORLD_SIZE")) >> ranks;
  return std::max(ranks, 1);
}

bool leave_job(bool finished) {
  const std::shared_ptr<ControlPlane> job = current_job();
  const bool together = job ? job->leave(finished) : finished;
  enter({}, {}, nullptr);
  return together;
}

World current_world() {
  const std::scoped_lock lock(membership().mutex);
  return membership().world;
}

std::shared_ptr<ControlPlane> current_job() {
  const std::scoped_lock lock(membership().mutex);
  return membership().job;
}

}  // namespace dlrt
