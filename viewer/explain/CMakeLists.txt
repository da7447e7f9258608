add_library(rankscope_explain STATIC
  batch.cpp bundles.cpp call_lists.cpp checks.cpp clues.cpp device_stops.cpp dropped_passes.cpp dumps.cpp ending.cpp ending_writer.cpp examiner.cpp explain.cpp
  first_look.cpp loss_scaler.cpp mismatches.cpp movement.cpp non_finite.cpp precedents.cpp process_ends.cpp
  queues.cpp replicas.cpp shard_edges.cpp sums.cpp transfers.cpp trends.cpp waits.cpp
  loop.cpp audit/agreement.cpp audit/buffers.cpp audit/carry_over.cpp audit/progress.cpp
  history/causes.cpp history/course.cpp history/drifts.cpp history/origins.cpp history/routers.cpp history/samples.cpp history/sizes.cpp
  history/spikes.cpp)
target_link_libraries(rankscope_explain PUBLIC rankscope_profile rankscope_resume)
rankscope_precompile(rankscope_explain)
