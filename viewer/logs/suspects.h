// Findings before they are ranked. Each function judges one family of sightings.
#pragma once

#include <string>
#include <vector>

#include "viewer/findings/report.h"
#include "viewer/logs/job.h"

namespace rankscope::logs {

struct Suspect {
  analysis::Finding finding;
  Role role = Role::origin;  // may differ from its rule's, given the rest of the log
  Sightings sightings;       // empty if it comes from step lines
  Quote quote;
  std::string unknown;
};

// From the table alone: the first sighting's texts, with the ranks and counts of all.
Suspect suspect_of(const LoggedJob& job, const Sightings& sightings);

// Adds a line of the log to the details.
void add_quote(const LoggedJob& job, Suspect& suspect, const Quote& quote);

// Exceptions, device errors and whatever else has its words in the table.
std::vector<Suspect> judge_messages(const LoggedJob& job);
// Signals and exit codes that no message of the same process accounts for.
std::vector<Suspect> judge_endings(const LoggedJob& job);
// Time-outs: who waited, and for whom.
std::vector<Suspect> judge_waits(const LoggedJob& job);
// NaN and Inf in step lines.
std::vector<Suspect> judge_steps(const LoggedJob& job);

// These add what other lines tell of a message.
void explain_attention(const LoggedJob& job, Suspect& suspect);
void explain_mismatch(const LoggedJob& job, Suspect& suspect);
void explain_further(const LoggedJob& job, Suspect& suspect);

// The launcher's reports of processes that SIGKILL ended, other than its own.
Sightings killed_processes(const LoggedJob& job);

template <typename T>
void add_evidence(Suspect& suspect, std::string key, T value) {
  suspect.finding.evidence.emplace_back(std::move(key), std::move(value));
}

}  // namespace rankscope::logs
