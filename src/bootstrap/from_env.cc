// Finds the job that a launcher started, and joins its ranks in a star with rank 0 at the root.

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "bootstrap/bootstrap.h"
#include "bootstrap/tcp.h"
#include "core/folders.h"
#include "core/ranks.h"
#include "ferry/error.h"

namespace ferry {
namespace {

// The variables through which one launcher describes a job.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
  std::vector<const char*> job;
  const char* job_on_host = nullptr;  // also tells jobs apart, but may differ between hosts
};

struct Job {
  int rank = 0;
  int size = 1;
  std::string address;  // public: any process can list those of sockets
  std::string token;    // what the launcher calls the job

  bool operator==(const Job&) const = default;
};

// Innermost first: torchrun may run under srun, and `ferry run` under either.
const std::vector<Launcher>& launchers() {
  static const std::vector<Launcher> kLaunchers{
      {"FERRY_RANK", "FERRY_WORLD_SIZE", "FERRY_WORLD_SIZE", {"FERRY_JOB"}},
      {"RANK",
       "WORLD_SIZE",
       "LOCAL_WORLD_SIZE",
       {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
       "TORCHELASTIC_RESTART_COUNT"},
      {"OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"},
       "PMIX_SERVER_TMPDIR"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}},
      {"SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_STEP_TASKS_PER_NODE",
       {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  };
  return kLaunchers;
}

int env_count(const char* name, int least) {
  constexpr int kMost = 1 << 16;
  const std::string value = env_text(name).value_or("");
  if (const std::optional<int> count = parse_int(value); count && *count >= least && *count <= kMost)
    return *count;
  throw InvalidValue(
      str_cat(name, " is \"", value, "\"; set it to a whole number from ", least, " to ", kMost));
}

// Ranks that each took themselves for the whole job would compute something else, without a word.
void refuse_half_a_job() {
  for (const Launcher& launcher : launchers()) {
    const bool has_rank = env_text(launcher.rank).value_or("0") != "0";
    if (!has_rank && env_text(launcher.size).value_or("1") == "1") continue;
    throw InvalidValue(str_cat(has_rank ? launcher.rank : launcher.size, " is set, but ",
                               has_rank ? launcher.size : launcher.rank,
                               " is not; set both, or neither for a group of one rank"));
  }
}

// Slurm writes "gpu[07-09,12],big1" for gpu07, gpu08, gpu09, gpu12 and big1.
std::string first_host_in(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = min(list.find(']', at), list.size());
  }
  return host;
}

// Where rank 0 of a job that spans hosts listens. The usual port lies below those that the kernel hands out.
std::string rendezvous_of(const Job& job, std::size_t job_hash) {
  constexpr int kFirstPort = 20000;
  constexpr int kPorts = 9000;
  const std::optional<std::string> given = env_text("FERRY_RENDEZVOUS");
  std::string host = given.value_or(
      env_text("MASTER_ADDR").value_or(first_host_in(env_text("SLURM_STEP_NODELIST").value_or(""))));
  if (host.empty()) {
    throw ResourceError(str_cat("rank ", job.rank, ": the job's ", job.size,
                                " ranks span hosts, and the launcher does not say where rank 0 is; set "
                                "FERRY_RENDEZVOUS to its host on all ranks, or use Group.from_mpi"));
  }
  // Other hosts know rank 0's by another name, so it listens on every interface, as torchrun's store does.
  if (!given && job.rank == 0 && is_loopback(host)) host = "0.0.0.0";
  std::string port = str_cat(kFirstPort + job_hash % kPorts);
  // A bare IPv6 address has several colons, and no port.
  if (const std::size_t colon = host.rfind(':');
      colon != std::string::npos && (host.find(':') == colon || host[colon - 1] == ']')) {
    port = host.substr(colon + 1);
    host.resize(colon);
  }
  std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  const std::optional<TcpAddress> address = TcpAddress::parse(port + "@" + host);
  if (!address || address->port == 0) {
    throw InvalidValue(str_cat("rank ", job.rank, ": FERRY_RENDEZVOUS is \"", given.value_or(""),
                               "\"; set it to rank 0's host, or to host:port"));
  }
  return address->written();
}

bool may_span_hosts(const Launcher& launcher, int size) {
  if (size == 1) return false;
  if (env_text("FERRY_RENDEZVOUS")) return true;
  if (const auto local = env_text(launcher.local_size)) return *local != str_cat(size);
  return env_text("SLURM_STEP_NUM_NODES").value_or("1") != "1" ||
         !is_loopback(env_text("MASTER_ADDR").value_or("localhost"));
}

Job find_job() {
  for (const Launcher& launcher : launchers()) {
    if (!env_text(launcher.rank) || !env_text(launcher.size)) continue;
    Job job{env_count(launcher.rank, 0), env_count(launcher.size, 1), {}};
    if (job.rank >= job.size) {
      throw InvalidValue(
          str_cat(launcher.rank, " is ", job.rank, "; it must be below ", launcher.size, ", ", job.size));
    }
    const bool spans_hosts = may_span_hosts(launcher, job.size);
    std::string key;
    for (const char* variable : launcher.job) {
      // Nodes may spell one host in different ways, as "localhost" on that host itself.
      const bool is_host = variable == std::string_view("MASTER_ADDR");
      if (const auto value = env_text(variable)) key += (is_host ? "" : *value) + "\n";
    }
    if (!spans_hosts && launcher.job_on_host != nullptr) key += env_text(launcher.job_on_host).value_or("");
    // Ranks of a launcher that names no job are its children.
    if (!spans_hosts && key.empty()) key = str_cat(::getppid());
    if (const auto secret = env_text("FERRY_JOB")) key += *secret;
    job.token = str_cat(key, " of ", job.size);
    const std::size_t hash = std::hash<std::string>{}(key);
    job.address =
        spans_hosts ? rendezvous_of(job, hash) : str_cat("ferry-job-", ::geteuid(), "-", std::hex, hash);
    return job;
  }
  refuse_half_a_job();
  return {};
}

// `ferry run` lists there the ranks that have exited, as one may before it has called.
std::optional<int> first_to_exit(int size) {
  const std::optional<std::string> folder = env_text("FERRY_RUN_FOLDER");
  return folder ? number_in<int>(str_cat(*folder, "/exited-of-", size)) : std::nullopt;
}

class JobStar {
 public:
  explicit JobStar(const Job& job)
      : job_(job), bootstrap_(job.rank, job.size, ranks_where(job.size, [](int /*rank*/) { return true; })) {}

  [[nodiscard]] const Job& job() const { return job_; }

  void meet(const InterruptCheck& interrupt_check) {
    if (has_met_) return;
    const std::unique_lock turn = take_turn(interrupt_check);
    SetupWait wait(job_.rank, "join the group", Timeouts::from_env(), interrupt_check);
    bootstrap_.meet({.address = job_.address,
                     .token = job_.token,
                     .first_to_exit = [&] { return first_to_exit(job_.size); }},
                    wait);
    has_met_ = true;
  }

  std::vector<std::string> all_gather(const std::string& blob, const InterruptCheck& interrupt_check) {
    const std::unique_lock turn = take_turn(interrupt_check);
    const Creation::Round round = Creation::next_round();
    SetupWait wait(job_.rank, "call its group's all_gather, as creating an Exchange does", round.timeouts,
                   interrupt_check);
    const char tag = round.creates ? 'c' : static_cast<char>('0' + plain_rounds_ % 2);
    std::vector<std::string> blobs = bootstrap_.all_gather(tag + blob, wait, round.is_first);
    require_same_tags(blobs);
    if (!round.creates) ++plain_rounds_;
    for (std::string& each : blobs) each.erase(0, 1);
    return blobs;
  }

 private:
  // A rank can time out in a round that the others complete, and its next try then meets their next call.
  void require_same_tags(const std::vector<std::string>& blobs) const {
    const std::vector<int> odd =
        ranks_where(job_.size, [&](int rank) { return blobs[rank][0] != blobs[0][0]; });
    if (odd.empty()) return;
    throw Mismatch(
        str_cat("rank ", job_.rank, ": rank 0 and ", ranks_text(odd),
                " are in different calls on their group, ",
                "as after a timeout that only some ranks had; make the same calls on all ranks, or start the "
                "job again"),
        odd);
  }

  std::unique_lock<std::timed_mutex> take_turn(const InterruptCheck& interrupt_check) {
    if (::getpid() != process_) {
      throw Error(str_cat("rank ", job_.rank, ": a forked child cannot use its parent's group"), {job_.rank});
    }
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock_for(kWaitSlice)) {
      if (interrupt_check) interrupt_check();
    }
    return lock;
  }

  Job job_;
  pid_t process_ = ::getpid();
  std::atomic<bool> has_met_ = false;
  std::timed_mutex mutex_;
  Bootstrap bootstrap_;
  int plain_rounds_ = 0;  // that have succeeded, and were no part of creating an `Exchange`
};

// One star serves the process, so a rank may ask for its group any number of times.
std::shared_ptr<JobStar> star_of(const Job& job) {
  static std::mutex mutex;
  static std::shared_ptr<JobStar> bootstrap;
  const std::lock_guard lock(mutex);
  if (!bootstrap || bootstrap->job() != job) bootstrap = std::make_shared<JobStar>(job);
  return bootstrap;
}

}  // namespace

Group Group::from_env(const InterruptCheck& interrupt_check) {
  const Job job = find_job();
  if (job.size == 1) return {0, 1, {}};
  const std::shared_ptr<JobStar> bootstrap = star_of(job);
  bootstrap->meet(interrupt_check);
  return {job.rank, job.size, [bootstrap, interrupt_check](const std::string& blob) {
            return bootstrap->all_gather(blob, interrupt_check);
          }};
}

}  // namespace ferry
