// The messages that are known, and what each one means.
#pragma once

#include <span>
#include <string_view>

#include "viewer/findings/report.h"

namespace rankscope::logs {

// Of two errors, the one whose role comes first is taken for the cause.
enum class Role {
  origin,     // names a fault where it happens
  exception,  // any other exception
  detection,  // a check noticed damage that may have been done elsewhere
  late,       // a device reported an earlier kernel's fault
  ending,     // how a process ended, in `code` or `signal`
  symptom,    // wrong, but it did not end the job
  outside,    // the job was stopped
  transport,  // the network or the rendezvous failed, perhaps because a peer died
  waiting,    // timed out
  lost_peer,  // a connection closed
  aftermath,  // follows any failure
  hint,       // a warning
  mention,    // an unknown line that calls itself an error
  fact,       // not reported; other findings draw on it
};

enum Trait : unsigned {
  recoverable = 1U << 0,  // programs catch it, so later steps make it a warning
  by_launcher = 1U << 1,  // about a process, not from it: a rank's prefix nearby is another's
  multiline = 1U << 2,
  certain = 1U << 3,    // the message is its own proof
  blameless = 1U << 4,  // the rank that prints it is not at fault
  harmless = 1U << 5,   // a hint that healthy jobs print too
  // Applies only where no other rule does. The rest of the message becomes the group `text`.
  fallback = 1U << 6,
  // The anchor starts a traceback, and the pattern is for its last line.
  after_frames = 1U << 7,
};

struct Rule {
  std::string_view name;  // stable: reports give it as the evidence's `rule`
  // Literals of 5 to 64 bytes, separated by "|". The pattern runs only around one, and must cover
  // it.
  std::string_view anchors;
  // RE2, on bytes. The groups rank, local, task and pid name the process, and step the step. All
  // named groups become evidence, and fill the {name} in the texts below. Text in <<double angle
  // brackets>> is dropped if a name in it has no value.
  std::string_view pattern;
  Role role = Role::fact;
  analysis::Kind kind = analysis::Kind::exception;
  unsigned traits = 0;
  std::string_view message;
  std::string_view unknown;  // what the log cannot tell
  std::string_view advice;   // may also use {record}, {check} and {check_data}
  analysis::Phase phase = analysis::Phase::none;

  [[nodiscard]] bool has(Trait trait) const { return (traits & trait) != 0; }
};

std::span<const Rule> model_rules();    // tensors, kernels, memory and settings
std::span<const Rule> cluster_rules();  // collectives, launchers and schedulers
std::span<const Rule> fact_rules();

}  // namespace rankscope::logs
