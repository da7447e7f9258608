add_subdirectory(data)
add_subdirectory(replay)

add_library(rankscope_runtime STATIC
  comm/communicator.cpp
  comm/mpi_transport.cpp
  comm/waiting.cpp
  comm/world.cpp
  inject/corrupt.cpp
  inject/faults.cpp
  inject/injection.cpp
  inject/kinds.cpp
  inject/wrong_data.cpp
  launch/launcher.cpp
  launch/private_network.cpp
  launch/stop_request.cpp
  launch/supervisor.cpp
  messages.cpp
  model/attention.cpp
  model/attention_core.cpp
  model/batch.cpp
  model/config.cpp
  model/layers.cpp
  model/moe.cpp
  model/parameter.cpp
  model/parameter_specs.cpp
  model/sites.cpp
  model/stage.cpp
  model/vocabulary.cpp
  op/collectives.cpp
  op/context.cpp
  op/operation.cpp
  options.cpp
  parallel/layout.cpp
  parallel/placement.cpp
  program.cpp
  train/checkpoints.cpp
  train/job.cpp
  train/optimizer.cpp
  train/optimizer_faults.cpp
  train/pipeline.cpp
  train/outputs.cpp
  train/plan.cpp
  train/progress.cpp
  train/reference.cpp
  train/run_header.cpp
  train/schedule.cpp
  train/trainer.cpp)
target_link_libraries(rankscope_runtime
  PUBLIC rankscope rankscope_checkpoint rankscope_kernels rankscope_runtime_data rankscope_settings
  PRIVATE rankscope_base rankscope_trace_reader rankscope_xxhash CLI11::CLI11 fmt::fmt MPI::MPI_CXX
          ${CMAKE_DL_LIBS})
# Ranks must be started by the launcher of the MPI that they are linked to.
set_source_files_properties(launch/launcher.cpp PROPERTIES
  COMPILE_DEFINITIONS RANKSCOPE_MPIRUN="${MPIEXEC_EXECUTABLE}")

add_executable(rankscope-train main.cpp)
target_link_libraries(rankscope-train PRIVATE rankscope_runtime)
install(TARGETS rankscope-train RUNTIME)

# It goes into mpirun, which has no sanitizer's library.
add_library(rankscope-loopback MODULE launch/loopback_module.cpp)
target_link_libraries(rankscope-loopback PRIVATE rankscope_settings)
target_compile_options(rankscope-loopback PRIVATE -fno-sanitize=all)
target_link_options(rankscope-loopback PRIVATE -fno-sanitize=all LINKER:--as-needed)
add_dependencies(rankscope-train rankscope-loopback)
install(TARGETS rankscope-loopback LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

if(RANKSCOPE_HAS_CUDA)
  add_subdirectory(cuda)
  add_subdirectory(selftest)
endif()
