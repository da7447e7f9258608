add_library(rankscope_logs STATIC
  anchors.cpp attention.cpp cluster_rules.cpp context.cpp endings.cpp explain_logs.cpp
  fact_rules.cpp job.cpp lines.cpp matcher.cpp messages.cpp model_rules.cpp numbers.cpp scan.cpp
  source.cpp stack.cpp steps.cpp waits.cpp)
target_link_libraries(rankscope_logs
  PUBLIC rankscope_findings
  PRIVATE rankscope_backends rankscope_collectives rankscope_streams re2::re2)
