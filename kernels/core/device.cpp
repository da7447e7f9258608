#include "kernels/core/device.h"

#include "formats/base/floats.h"
#include "kernels/core/contract.h"

namespace rankscope::kernels {
namespace {

Contract transfer_contract(std::string_view operation, const Device& device, const Tensor& tensor) {
  Contract contract(operation);
  contract.exists("the tensor", tensor);
  contract.require(&tensor.device() == &device, "the tensor is on another device");
  return contract;
}

void check_host_bytes(const Contract& contract, const Tensor& tensor, size_t bytes) {
  if (bytes != tensor.bytes()) {
    contract.fail(fmt::format("{} has {} bytes, but the host's buffer has {}", tensor.describe(),
                              tensor.bytes(), bytes));
  }
}

}  // namespace

Tensor Device::allocate(DType dtype, int64_t rows, int64_t columns) {
  int64_t elements = 0;
  int64_t bytes = 0;
  const bool valid = size_of(dtype) > 0 && rows >= 0 && columns >= 0 &&
                     !__builtin_mul_overflow(rows, columns, &elements) &&
                     !__builtin_mul_overflow(elements, size_of(dtype), &bytes);
  Contract("allocate").require(valid, "no tensor can be {}[{}, {}]", name_of(dtype), rows, columns);
  Tensor tensor;
  if (bytes > 0) tensor.memory_ = allocate_bytes(bytes);
  tensor.device_ = this;
  tensor.dtype_ = dtype;
  tensor.rows_ = rows;
  tensor.columns_ = columns;
  tensor.row_stride_ = columns;
  return tensor;
}

Tensor Device::zeros(DType dtype, int64_t rows, int64_t columns) {
  Tensor tensor = allocate(dtype, rows, columns);
  const uint64_t zero = 0;
  if (tensor.size() > 0) {
    fill_bytes(tensor, std::as_bytes(std::span(&zero, 1)).first(size_of(dtype)));
  }
  return tensor;
}

void Device::upload(std::span<const std::byte> from, const Tensor& to) {
  check_host_bytes(transfer_contract("upload", *this, to), to, from.size());
  if (!from.empty()) upload_bytes(from.data(), to);
}

void Device::download(const Tensor& from, std::span<std::byte> to) {
  check_host_bytes(transfer_contract("download", *this, from), from, to.size());
  if (!to.empty()) download_bytes(from, to.data());
}

void Device::copy(const Tensor& from, const Tensor& to) {
  transfer_contract("copy", *this, from)
      .matrix("the destination", to, from.dtype(), from.rows(), from.columns());
  if (from.size() > 0) copy_bytes(from, to);
}

void Device::fill(const Tensor& tensor, double value) {
  const Contract contract = transfer_contract("fill", *this, tensor);
  const auto fill_with = [&](auto element) {
    if (tensor.size() > 0) fill_bytes(tensor, std::as_bytes(std::span(&element, 1)));
  };
  const auto integer = [&](double lowest, double end) {
    contract.require(value >= lowest && value < end, "{} does not fit {}", value,
                     name_of(tensor.dtype()));
    return static_cast<int64_t>(value);
  };
  switch (tensor.dtype()) {
    case DType::f32:
      return fill_with(static_cast<float>(value));
    case DType::bf16:
      return fill_with(to_bf16(static_cast<float>(value)));
    case DType::f16:
      return fill_with(to_f16(static_cast<float>(value)));
    case DType::f64:
      return fill_with(value);
    case DType::i32:
      return fill_with(static_cast<int32_t>(integer(-0x1p31, 0x1p31)));
    case DType::i64:
      return fill_with(integer(-0x1p63, 0x1p63));
    case DType::u8:
      return fill_with(static_cast<uint8_t>(integer(0, 256)));
    default:
      contract.fail(fmt::format("{} has an unsupported dtype", tensor.describe()));
  }
}

void Device::observe_launches(LaunchObserver* observer, std::optional<Target> plan_for) {
  observer_ = observer;
  const bool elsewhere = plan_for && plan_for->sm != 0 && plan_for->name != target().name;
  planned_target_ = observer != nullptr && elsewhere ? plan_for : std::nullopt;
}

Tensor from_floats(Device& device, DType dtype, int64_t rows, int64_t columns,
                   std::span<const float> values) {
  Tensor tensor = device.allocate(dtype, rows, columns);
  Contract("from_floats").float_vector("the tensor", tensor, std::ssize(values));
  if (dtype == DType::f32) {
    device.upload(std::as_bytes(values), tensor);
    return tensor;
  }
  std::vector<uint16_t> bits(values.size());
  for (size_t i = 0; i < bits.size(); ++i) {
    bits[i] = dtype == DType::bf16 ? to_bf16(values[i]) : to_f16(values[i]);
  }
  device.upload(std::as_bytes(std::span(bits)), tensor);
  return tensor;
}

Tensor from_ints(Device& device, std::span<const int32_t> values) {
  return upload(device, DType::i32, values);
}

std::vector<float> to_floats(const Tensor& tensor) {
  Contract("to_floats").floats("the tensor", tensor);
  if (tensor.dtype() == DType::f32) return download<float>(tensor);
  const auto bits = download<uint16_t>(tensor);
  std::vector<float> values(bits.size());
  for (size_t i = 0; i < bits.size(); ++i) {
    values[i] = tensor.dtype() == DType::bf16 ? from_bf16(bits[i]) : from_f16(bits[i]);
  }
  return values;
}

std::vector<int32_t> to_ints(const Tensor& tensor) {
  Contract("to_ints").matrix("the tensor", tensor, DType::i32);
  return download<int32_t>(tensor);
}

}  // namespace rankscope::kernels
