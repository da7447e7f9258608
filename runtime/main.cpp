#include "runtime/program.h"

int main(int argc, char** argv) { return rankscope::runtime::run_program(argc, argv, nullptr); }
