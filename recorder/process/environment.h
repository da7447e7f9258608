// What the header says of the process around the recorder.
#pragma once

#include <map>
#include <string>

namespace rankscope::recorder {

// Launcher ranks and the settings of numerical libraries, without anything that looks like a
// secret.
std::map<std::string, std::string> allowed_environment();

// Well-known shared libraries that are loaded now, each with the file name that it resolves to.
std::map<std::string, std::string> loaded_libraries();

}  // namespace rankscope::recorder
