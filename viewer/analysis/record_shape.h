// Splits a record into its numbers and its shape. The numbers are what changes between two healthy
// steps: times, ids, sequence numbers, metrics and the finite part of fingerprints. The shape is
// everything else, including fields that this version does not know.
#pragma once

#include <functional>

#include "formats/trace/record_head.h"
#include "viewer/analysis/records.h"

namespace rankscope::analysis {

// Where a record's ids point.
struct StepIds {
  // The lowest id that the step gave out. Ids from there on count by their distance from it.
  uint64_t first = 0;
  // Says what a lower id stands for as an input.
  std::function<uint64_t(uint64_t id)> shape_of_earlier;
};

// A hash of the shape.
uint64_t shape_of(const trace::RecordHead& head, const StepIds& ids);

// Gives a record the numbers of another with the same shape. Returns false if they are not
// encoded in the usual way, and need a full parse.
bool copy_numbers(const trace::RecordHead& from, Record& to, bool with_profiles);

}  // namespace rankscope::analysis
