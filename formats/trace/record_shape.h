// Splits a record into three parts, by what may change between two healthy steps:
// - numbers: times, ids, sequence numbers, metrics and the finite part of fingerprints;
// - details, which no check of a run's structure reads: the values of attributes, reduction
//   lengths, and the particulars of an accepted launch;
// - structure: everything else, including fields that this version does not know.
#pragma once

#include <functional>

#include "formats/trace/record_head.h"
#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// Hashes of all of a record but its numbers.
struct RecordShape {
  uint64_t structure = 0;
  uint64_t details = 0;
  bool operator==(const RecordShape&) const = default;
};

// Where a record's ids point.
struct StepIds {
  // The lowest id that the step gave out. Ids from there on count by their distance from it.
  uint64_t first = 0;
  // Says what a lower id stands for as an input.
  std::function<uint64_t(uint64_t id)> shape_of_earlier;
};

RecordShape shape_of(const RecordHead& head, const StepIds& ids);

// Gives a record the numbers of another with the same shape. False means that it must be parsed.
bool copy_numbers(const RecordHead& from, Record& to, bool with_profiles);

// Makes the record from its head alone, if it is a launch that was accepted.
bool read_bare_launch(const RecordHead& head, Record& record);

// Later records say more about a launch, and about a tensor that has no fingerprint yet.
bool is_completed_later(const RecordHead& head);

void prefetch_sketch(const Tensor& tensor);

// Asks the cache for what `copy_numbers` will soon write, when it goes through these in order.
void prefetch_numbers(std::span<const Record> records);

}  // namespace rankscope::trace
