add_library(rankscope_report STATIC
  dump.cpp html.cpp json.cpp junit.cpp page.cpp plots.cpp profile_html.cpp
  profile_text.cpp profile_words.cpp text.cpp)
target_link_libraries(rankscope_report PUBLIC rankscope_profile nlohmann_json::nlohmann_json)
rankscope_precompile(rankscope_report)
