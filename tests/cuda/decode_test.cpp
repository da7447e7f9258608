#include "recorder/gpu/cupti/decode.h"

#include <gmock/gmock.h>

namespace rankscope::cupti {
namespace {

using testing::ElementsAre;

TEST(CuptiDecoder, ReadsTheGeometryOfEveryWayToLaunch) {
  auto* stream = reinterpret_cast<cudaStream_t>(testing::UnitTest::GetInstance());
  const cudaLaunchKernel_v7000_params plain{nullptr, {9, 0, 2}, {32, 4, 1}, nullptr, 512, stream};
  const cudaLaunchKernel_ptsz_v7000_params per_thread{nullptr, {9, 0, 2}, {32, 4, 1},
                                                      nullptr, 512,       stream};
  const cudaLaunchCooperativeKernel_v9000_params cooperative{nullptr, {9, 0, 2}, {32, 4, 1},
                                                             nullptr, 512,       stream};
  const cudaLaunchConfig_t config{{9, 0, 2}, {32, 4, 1}, 512, stream};
  const cudaLaunchKernelExC_v11060_params extended{&config};
  const cuLaunchKernel_params driver{nullptr, 9, 0, 2, 32, 4, 1, 512, stream};
  const cuLaunchCooperativeKernel_params driver_cooperative{nullptr, 9, 0,   2,     32,
                                                            4,       1, 512, stream};
  const CUlaunchConfig driver_config{9, 0, 2, 32, 4, 1, 512, stream};
  const cuLaunchKernelEx_params driver_extended{&driver_config};
  constexpr auto runtime = CUPTI_CB_DOMAIN_RUNTIME_API;
  const std::tuple<CUpti_CallbackDomain, CUpti_CallbackId, const void*> calls[] = {
      {runtime, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, &plain},
      {runtime, CUPTI_RUNTIME_TRACE_CBID___cudaLaunchKernel_v13000, &plain},
      {runtime, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_ptsz_v7000, &per_thread},
      {runtime, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchCooperativeKernel_v9000, &cooperative},
      {runtime, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060, &extended},
      {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &driver},
      {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
       &driver_cooperative},
      {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, &driver_extended}};
  for (const auto& [domain, id, parameters] : calls) {
    SCOPED_TRACE(id);
    const CUpti_CallbackData call{.functionParams = parameters, .correlationId = 77};
    EXPECT_EQ(work_of(domain, id, call), Work::kernel);
    const RankscopeLaunch launch = decode_launch(domain, id, call);
    EXPECT_THAT(launch.grid, ElementsAre(9, 0, 2));
    EXPECT_THAT(launch.block, ElementsAre(32, 4, 1));
    EXPECT_EQ(launch.dynamic_shared_bytes, 512);
    EXPECT_EQ(launch.stream, stream);
    EXPECT_EQ(launch.correlation, 77);
    EXPECT_EQ(describe_refusal(cudaErrorInvalidConfiguration, launch),
              "grid.y is 0, but must be at least 1; CUDA error 9 (invalid configuration argument)");
  }
  EXPECT_EQ(
      work_of(runtime, CUPTI_RUNTIME_TRACE_CBID_cudaMalloc_v3020, {.functionName = "cudaMalloc"}),
      Work::none);
  EXPECT_EQ(work_of(runtime, CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000,
                    {.functionName = "cudaGraphLaunch"}),
            Work::graph);
}

TEST(CuptiDecoder, NamesKernelsAsTheirAuthorsDo) {
  EXPECT_EQ(demangled("_Z4ropePfi"), "rope(float*, int)");
  EXPECT_EQ(demangled("triton_"), "triton_");
  EXPECT_EQ(demangled("f"), "f");
}

TEST(CuptiDecoder, PointsToTheOptInForMuchSharedMemory) {
  const RankscopeLaunch launch{
      .grid = {1, 1, 1}, .block = {32, 1, 1}, .dynamic_shared_bytes = 65536};
  EXPECT_THAT(describe_refusal(cudaErrorInvalidValue, launch),
              testing::HasSubstr("cudaFuncAttributeMaxDynamicSharedMemorySize"));
}

TEST(CuptiDecoder, TimesAGraphAsAWhole) {
  const CUpti_ActivityGraphTrace2 graph{CUPTI_ACTIVITY_KIND_GRAPH_TRACE, 5, 100, 250};
  const Executed executed =
      decode_activity(reinterpret_cast<const CUpti_Activity&>(graph)).value_or(Executed());
  EXPECT_EQ(std::tuple(executed.correlation, executed.completion.device_end_ns),
            std::tuple(5, 250));
}

TEST(CuptiDecoder, ReadsWhatOnlyTheDeviceKnows) {
  CUpti_ActivityKernel10 kernel{.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
  kernel.correlationId = 5;
  kernel.start = 100;
  kernel.end = 250;
  kernel.registersPerThread = 168;
  kernel.staticSharedMemory = 4096;
  const auto executed = decode_activity(reinterpret_cast<const CUpti_Activity&>(kernel));
  ASSERT_TRUE(executed);
  const RankscopeCompletion& done = executed->completion;
  EXPECT_EQ(std::tuple(executed->correlation, done.device_start_ns, done.device_end_ns,
                       done.registers, done.static_shared_bytes),
            std::tuple(5, 100, 250, 168, 4096));
  EXPECT_FALSE(decode_activity({CUPTI_ACTIVITY_KIND_DEVICE}));
}

TEST(CuptiDecoder, TellsAnEarlierKernelsFaultFromARefusedCall) {
  for (const int error :
       {CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_ASSERT, CUDA_ERROR_MISALIGNED_ADDRESS})
    EXPECT_TRUE(is_device_fault(error));
  for (const int error : {cudaSuccess, cudaErrorNotReady, cudaErrorLaunchOutOfResources,
                          cudaErrorHostMemoryAlreadyRegistered})
    EXPECT_FALSE(is_device_fault(error));
  EXPECT_TRUE(is_outside_failure(CUDA_ERROR_ECC_UNCORRECTABLE));
  EXPECT_FALSE(is_outside_failure(CUDA_ERROR_INVALID_VALUE));
}

}  // namespace
}  // namespace rankscope::cupti
