// Draws a profile for a terminal, and words its figures for the HTML report too.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "viewer/profile/profile.h"
#include "viewer/report/text.h"

namespace rankscope::report {

std::string to_text(const profile::Result& result, const TextStyle& style);

// Labels with one sentence each, not yet escaped.
std::vector<std::pair<std::string_view, std::string>> profile_facts(const profile::Profile& run);

// In rank order if there is room for all; otherwise those that were waited for most come first.
std::vector<const profile::RankProfile*> ranks_by_interest(const profile::Profile& run,
                                                           size_t room);

std::string duration(double seconds);
std::string difference(double from_seconds, double to_seconds);
std::string percent(double part, double whole);

}  // namespace rankscope::report
