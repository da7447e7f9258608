add_library(rankscope_profile STATIC
  activity.cpp balance.cpp compare.cpp device_work.cpp host_timeline.cpp idle.cpp laggards.cpp
  lasting.cpp memory.cpp notes.cpp peers.cpp profile.cpp stragglers.cpp timing.cpp totals.cpp work.cpp)
target_link_libraries(rankscope_profile PUBLIC rankscope_model)
rankscope_precompile(rankscope_profile)
