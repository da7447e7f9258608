// The writing side of a ring file: one thread adds records, and the drain takes them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <span>

#include "formats/trace/ring_format.h"
#include "formats/trace/segment_writer.h"

namespace rankscope::recorder {

// Private zeroed memory, of which only the touched pages cost anything.
class Mapping {
 public:
  // Throws std::system_error.
  explicit Mapping(size_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] uint8_t* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  uint8_t* data_;
  size_t size_;
};

enum class Priority : uint8_t {
  ordinary,
  // The values of a failing operation. They wait for room unless the job forbids it.
  capture,
  // Ends, failed checks and deaths. They may use the headroom that others must leave free.
  essential,
};

// Aligned so that no two rings' positions share a cache line.
class alignas(64) Ring {
 public:
  // Creates and maps the file. Throws std::system_error.
  Ring(const std::filesystem::path& folder, const trace::ProcessIdentity& identity, uint32_t stream,
       uint64_t bytes);

  // The size of the file of a ring that was asked for these bytes.
  static uint64_t file_bytes(uint64_t bytes);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] uint32_t stream() const { return stream_; }
  [[nodiscard]] uint64_t capacity() const { return capacity_; }
  [[nodiscard]] uint64_t head() const { return head_.load(std::memory_order_acquire); }
  [[nodiscard]] uint64_t tail() const { return tail_.load(std::memory_order_acquire); }

  // ---- For the one thread that writes ----

  // Where the next record goes. It is contiguous, because the data is mapped twice in a row.
  [[nodiscard]] std::span<uint8_t> window(Priority priority) const {
    const uint64_t used = head_.load(std::memory_order_relaxed) - tail();
    return {data_ + offset_ + trace::commit_bytes, room(capacity_ - used, priority)};
  }

  [[nodiscard]] size_t largest_record(Priority priority) const { return room(capacity_, priority); }

  // Publishes the record at the start of the window.
  void commit(size_t size) {
    uint8_t* frame = data_ + offset_;
    const uint64_t position = head_.load(std::memory_order_relaxed);
    const uint64_t word = trace::commit_word(position, {frame + trace::commit_bytes, size});
    std::memcpy(frame, &word, sizeof word);
    const uint64_t length = trace::frame_bytes(size);
    offset_ += length;
    if (offset_ >= capacity_) offset_ -= capacity_;
    records_.store(records_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    publish(header_->head, position + length);
    head_.store(position + length, std::memory_order_release);
  }

  // Takes back every record of a ring that is never drained.
  void retract();

  // ---- For the drain ----

  [[nodiscard]] trace::ByteSpan bytes(uint64_t begin, uint64_t end) const {
    return {data_ + begin % capacity_, end - begin};
  }
  // Frees the bytes before `position`, which held `records` records since the last call.
  void release(uint64_t position, uint64_t records);
  // Frees everything, and returns how many records that were.
  uint64_t discard();
  void set_heartbeat(uint64_t unix_ns) { publish(header_->heartbeat_unix_us, unix_ns / 1000); }
  void set_own_position(uint64_t position) { publish(header_->own_position, position); }
  void set_thread_rings(uint64_t count) { publish(header_->thread_rings, count); }
  // Lets other hosts of a network file system see the ring as it is now.
  void write_back() const;
  void remove_file() const;

  // ---- For any thread, and for signal handlers ----

  void count_lost(uint32_t cause, uint64_t count = 1);
  [[nodiscard]] uint64_t lost(uint32_t cause) const { return lost_[cause].load(); }

  // If `address` lies in the ring, swaps the file for plain memory, so that the access that raised
  // SIGBUS can go on. Returns whether it did.
  bool abandon_file_at(const void* address);
  [[nodiscard]] bool abandoned() const { return abandoned_.load(); }

 private:
  static void publish(uint64_t& word, uint64_t value) {
    std::atomic_ref(word).store(trace::guard(value), std::memory_order_release);
  }

  [[nodiscard]] size_t room(uint64_t free, Priority priority) const {
    const uint64_t kept = trace::commit_bytes + (priority == Priority::essential ? 0 : headroom_);
    return free > kept ? std::min<uint64_t>(free - kept, trace::max_record_bytes) : 0;
  }

  std::filesystem::path path_;
  uint32_t stream_;
  uint64_t capacity_;
  uint64_t headroom_;
  Mapping mapping_;
  trace::RingHeader* header_;
  uint8_t* data_;
  // The file's header only mirrors these, since the file can fail.
  uint64_t offset_ = 0;
  std::atomic<uint64_t> head_ = 0;
  std::atomic<uint64_t> records_ = 0;
  std::atomic<uint64_t> tail_ = 0;
  uint64_t released_records_ = 0;
  std::array<std::atomic<uint64_t>, trace::loss_cause_slots> lost_{};
  std::atomic<bool> abandoned_ = false;
};

}  // namespace rankscope::recorder
