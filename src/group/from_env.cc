// Finds the job that a launcher started, and joins its ranks in a star with rank 0 at the centre.

#include <unistd.h>

#include <charconv>
#include <memory>
#include <mutex>
#include <thread>

#include "ferry/error.h"
#include "group/socket.h"

namespace ferry {
namespace {

// The variables through which one launcher describes a job.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
  std::vector<const char*> job;
};

struct Job {
  int rank = 0;
  int size = 1;
  std::string name;
};

// Innermost first: torchrun may run under srun, and `ferry run` under either.
const std::vector<Launcher>& launchers() {
  static const std::vector<Launcher> kLaunchers{
      {"FERRY_RANK", "FERRY_WORLD_SIZE", "FERRY_WORLD_SIZE", {"FERRY_JOB"}},
      {"RANK",
       "WORLD_SIZE",
       "LOCAL_WORLD_SIZE",
       {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
      {"OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       {"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"}},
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
  int count = 0;
  const char* end = value.data() + value.size();
  const auto [stop, problem] = std::from_chars(value.data(), end, count);
  if (problem != std::errc() || stop != end || count < least || count > kMost) {
    throw InvalidValue(
        text(name, " is \"", value, "\"; set it to a whole number from ", least, " to ", kMost));
  }
  return count;
}

// Ranks that each took themselves for the whole job would compute something else, without a word.
void refuse_half_a_job() {
  for (const Launcher& launcher : launchers()) {
    const bool has_rank = env_text(launcher.rank).value_or("0") != "0";
    if (!has_rank && env_text(launcher.size).value_or("1") == "1") continue;
    throw InvalidValue(text(has_rank ? launcher.rank : launcher.size, " is set, but ",
                            has_rank ? launcher.size : launcher.rank,
                            " is not; set both, or neither for a group of one rank"));
  }
}

Job find_job() {
  for (const Launcher& launcher : launchers()) {
    if (!env_text(launcher.rank) || !env_text(launcher.size)) continue;
    Job job{env_count(launcher.rank, 0), env_count(launcher.size, 1), {}};
    if (job.rank >= job.size) {
      throw InvalidValue(
          text(launcher.rank, " is ", job.rank, "; it must be below ", launcher.size, ", ", job.size));
    }
    if (const auto local = env_text(launcher.local_size); local && *local != text(job.size)) {
      throw ResourceError(text("rank ", job.rank, ": the job's ", job.size, " ranks span hosts (",
                               launcher.local_size, " is ", *local,
                               "), and an exchange needs them on one; give Ferry a group for each host"));
    }
    std::string key;
    for (const char* variable : launcher.job) {
      if (const auto value = env_text(variable)) key += *value + "\n";
    }
    if (key.empty()) key = text(::getppid());  // ranks of a launcher that names no job are its children
    job.name = text("ferry-job-", ::geteuid(), "-", std::hex, std::hash<std::string>{}(key));
    return job;
  }
  refuse_half_a_job();
  return {};
}

class Star {
 public:
  Star(const Job& job, const InterruptCheck& interrupt_check) : job_(job), interrupt_check_(interrupt_check) {
    SetupWait wait(job.rank, "join the group", Patience::from_env(), interrupt_check);
    const std::string token = text("one of ", job.size);
    sockets_.resize(job.size);
    if (job.rank == 0) {
      accept_ranks(Socket::listen(job.name), token, 1, sockets_, wait);
      return;
    }
    while (!(sockets_[0] = Socket::connect(job.name))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      wait.tick({0});
    }
    if (!sockets_[0].send(greeting(token, job.rank))) wait.lost(0);
  }

  std::vector<std::string> all_gather(const std::string& blob) {
    const std::lock_guard lock(mutex_);
    SetupWait wait(job_.rank, "create an Exchange", Patience::from_env(), interrupt_check_);
    if (blob.size() > kMaxBlobBytes)
      throw InvalidValue(text("a blob holds at most ", kMaxBlobBytes, " bytes"));
    try {
      return job_.rank == 0 ? gather_and_relay(blob, wait) : send_and_collect(blob, wait);
    } catch (...) {
      for (const Socket& socket : sockets_) socket.hang_up();  // half a round would garble the next
      throw;
    }
  }

 private:
  static constexpr std::size_t kMaxBlobBytes = 1 << 16;
  static constexpr char kBlob = 'b';
  static constexpr char kLost = 'x';

  std::vector<std::string> gather_and_relay(const std::string& blob, SetupWait& wait) {
    std::vector<std::string> blobs{blob};
    try {
      for (int peer = 1; peer < job_.size; ++peer)
        blobs.push_back(sockets_[peer].receive_from(peer, wait).bytes);
    } catch (const PeerLost& lost) {
      for (int peer = 1; peer < job_.size; ++peer) (void)sockets_[peer].send(text(kLost, lost.ranks()[0]));
      throw;
    }
    // A peer that has gone by now is found in the next round.
    for (int peer = 1; peer < job_.size; ++peer) {
      for (const std::string& each : blobs) (void)sockets_[peer].send(kBlob + each);
    }
    return blobs;
  }

  std::vector<std::string> send_and_collect(const std::string& blob, SetupWait& wait) {
    (void)sockets_[0].send(blob);  // if the centre has gone, its last word may still name the cause
    std::vector<std::string> blobs;
    while (std::ssize(blobs) < job_.size) {
      const std::string message = sockets_[0].receive_from(0, wait).bytes;
      if (message.starts_with(kLost)) wait.lost(std::stoi(message.substr(1)));
      blobs.push_back(message.substr(1));
    }
    return blobs;
  }

  Job job_;
  InterruptCheck interrupt_check_;
  std::mutex mutex_;
  std::vector<Socket> sockets_;
};

}  // namespace

Group Group::from_env(const InterruptCheck& interrupt_check) {
  const Job job = find_job();
  if (job.size == 1) return {0, 1, {}};

  // One star serves the process, so a rank may ask for its group any number of times.
  static std::mutex mutex;
  static std::shared_ptr<Star> star;
  const std::lock_guard lock(mutex);
  if (!star) star = std::make_shared<Star>(job, interrupt_check);
  return {job.rank, job.size, [shared = star](const std::string& blob) { return shared->all_gather(blob); }};
}

}  // namespace ferry
