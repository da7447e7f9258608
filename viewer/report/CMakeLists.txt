add_library(rankscope_report STATIC dump.cpp json.cpp text.cpp)
target_link_libraries(rankscope_report PUBLIC rankscope_analysis nlohmann_json::nlohmann_json)
