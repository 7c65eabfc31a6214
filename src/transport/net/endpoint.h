#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "core/descriptor.h"
#include "core/timeouts.h"
#include "transport/net/message_handler.h"
#include "transport/net/transport.h"

namespace ferry {

// One rank's end of the network in one generation. Its progress thread takes active messages in, and goes on
// sending, while the rank does other work. That thread makes no CUDA call and takes no lock of the caller's.
class NetEndpoint {
 public:
  // What the watchdog reads about a peer.
  struct Connection {
    Clock::time_point heard_at;
    Clock::time_point idle_at;  // when the progress thread last found nothing more to take in
    bool has_failed = false;
  };

  // What becomes of peers with puts under way. One that is cut off counts as lost.
  enum class Stuck : u8 { kAwaited, kGivenUp, kCutOff };

  // `memory` holds the places.
  NetEndpoint(const Nic& nic, const MessageHandler::Places& places, std::vector<std::shared_ptr<void>> memory,
              const std::optional<DirectMemory>& direct = {});
  NetEndpoint(const NetEndpoint&) = delete;
  NetEndpoint& operator=(const NetEndpoint&) = delete;
  ~NetEndpoint();

  // A secret, as one word of text.
  [[nodiscard]] std::string address();
  void connect(int peer, const std::string& address);

  // For one thread: the one that runs steps, or the send proxy. The active message has room for `bytes` more,
  // and leaves by the next `flush`.
  ActiveMessage& message_for(int peer, std::size_t bytes = 0);
  void flush();

  // For the same thread, with GPUDirect; see `NetTransport`. Peers that have gone are always given up on.
  u64 put(int peer, Region region, u64 offset, const std::byte* from, std::size_t bytes);
  u64 puts_landed(Stuck stuck);

  // For any thread. It goes ahead of the open active message.
  void send_at_once(int peer, ActiveMessage& message);

  // Asks the peers to confirm all that has been flushed. The second waits a moment for that, and returns the
  // peers that still owe it, whose connections are whole and whose control blocks do not show them gone. UCX
  // alone would miss a death while a forked child holds the dead rank's sockets.
  void ask_for_acks();
  std::vector<int> await_acks();

  // Both of those, but a peer that is stopped holds this up for only 2 s.
  void get_acks_briefly();

  // The seconds until the peer has answered an empty message. Empty if it has not within a few.
  std::optional<double> ping(int peer);

  // Nothing more is taken from the peer once this has returned.
  void shut_out(int peer);

  [[nodiscard]] std::vector<Connection> connections();  // by peer

  [[nodiscard]] i64 bytes_sent() const { return bytes_sent_; }

 private:
  struct Peer {
    Key key{};
    ActiveMessage open;
    bool is_connected = false;
    bool has_news = false;  // since the last question
    bool is_cut_off = false;
    u32 messages = 0;
    u64 asked = 0;
    u64 answered = 0;
    u32 messages_come = 0;
    Clock::time_point heard_at;
  };

  static void stop_all();
  void stop();
  void progress_on_events();
  void progress_by_polling();

  // These need the lock.
  void send(int peer, ActiveMessage& message);
  void ask(int peer);
  void answer(int peer);
  bool take_in();
  [[nodiscard]] bool has_gone(int peer) const;

  int rank_;
  std::vector<int> remote_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<ControlBlock*> control_blocks_;
  Key key_;
  MessageHandler handler_;
  std::vector<Peer> peers_;
  ActiveMessage note_;  // a question or an answer
  bool any_open_ = false;
  bool any_came_ = false;
  Clock::time_point idle_at_;
  std::atomic<i64> bytes_sent_ = 0;

  std::mutex mutex_;
  std::condition_variable turned_;
  std::unique_ptr<NetTransport> transport_;  // null once the process is ending
  Descriptor stop_;
  std::thread progress_thread_;
};

}  // namespace ferry
