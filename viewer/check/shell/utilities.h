// What scripts learn from small programs and from Slurm, worked out without them.
#pragma once

#include "viewer/check/shell/expansion.h"

namespace rankscope::check::shell {

// What echo, printf, cat, dirname, basename, realpath, expr, seq, bc, tr or wc would print, in
// their plain uses. Nothing for other programs and uses. `folder` is the working directory.
std::optional<std::string> output_of(const Words& words, const std::optional<std::string>& input,
                                     const std::string& folder, Expander& expander);

// The variables that Slurm sets for these options of sbatch or srun, added to those of `outer`.
Environment slurm_variables(const Words& options, Environment outer = {});

// The options in a script's #SBATCH lines.
Words sbatch_options(std::string_view script);

}  // namespace rankscope::check::shell
