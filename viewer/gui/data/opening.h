// The slow steps from a request to a session. None of them belongs on the window's thread.
#pragma once

#include <functional>

#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/session.h"

namespace rankscope::gui {

// With absolute paths, and a trace's folder in place of one of its files.
Request tidied(Request request);

// The readers, and no report but what could not be imported. Throws InputError.
Session read_session(const Request& request);

// Adds the report, unless the job is cancelled first. `ready`, if set, is called before the long
// part, when the session is worth showing: with a first guess at the cause, if there is one.
void examine(Session& session, Job& job, const std::function<void()>& ready);

// Changes when a trace's files do.
uint64_t signature_of(const Request& request);

}  // namespace rankscope::gui
