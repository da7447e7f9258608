// Writes the trace of a large made-up job, and prints as JSON what it holds.
#include <fmt/format.h>

#include <cmath>
#include <span>
#include <string>

#include "bench/viewer/made_up_job.h"

int main(int argc, char** argv) try {
  using rankscope::bench::Shape;
  const std::span arguments(argv, argc);
  Shape shape;
  constexpr int replica = Shape::tp * Shape::pp;
  if (argc == 6) {
    shape.dp = std::stoi(arguments[2]) / replica;
    shape.microbatches = std::stoi(arguments[4]);
    shape.fault = arguments[5];
  }
  if (argc != 6 || shape.dp < 1 || shape.microbatches < 1 ||
      (shape.fault != "nan" && shape.fault != "hang" && shape.fault != "none")) {
    fmt::print(stderr,
               "usage: generate_trace NEW_FOLDER RANKS EVENTS MICROBATCHES nan|hang|none\n"
               "RANKS is rounded down to a multiple of {}.\n",
               replica);
    return 2;
  }
  shape.steps = static_cast<int>(std::max(
      std::ceil(std::stod(arguments[3]) / static_cast<double>(records_a_step(shape))), 1.0));
  if (!std::filesystem::create_directories(arguments[1]))
    throw std::runtime_error("the folder already exists");
  const uint64_t records = write_job(arguments[1], shape);
  fmt::print(R"({{"events": {}, "steps": {}, "rank": {}, "step": {}, "site": "layers.{}.mlp"}})"
             "\n",
             records, shape.steps, shape.faulty_rank(), shape.faulty_step(), shape.faulty_layer());
} catch (const std::exception& error) {
  std::fprintf(stderr, "generate_trace: %s\n", error.what());
  return 2;
}
