// Finds the training commands among a script's, and how many ranks each one starts.
#pragma once

#include "viewer/check/findings.h"
#include "viewer/check/shell/script.h"

namespace rankscope::check {

struct Launch {
  std::string program;  // such as "pretrain_gpt.py" or "megatron sft"; empty for flags alone
  std::string place;
  Words arguments;
  shell::Environment variables;
  Size world;
  Names depends_on;
  Findings findings;  // about the way that it is started
};

// The variables that launchers and frameworks read.
Names watched_variables();

std::vector<Launch> find_launches(const shell::Script& script);

}  // namespace rankscope::check
