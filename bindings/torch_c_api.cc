#include "torch_c_api.h"

#include <dlfcn.h>

#include <string>

namespace nb = nanobind;

namespace ferry {
namespace {

// An `at::Tensor` is one pointer, and follows the header of its Python object.
void* handle_of(nb::handle tensor) { return tensor.ptr() + 1; }

}  // namespace

std::optional<TorchCApi> TorchCApi::find() {
  // Its dependencies are searched too. It stays loaded, as PyTorch does.
  static void* const kLibrary = ::dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  if (kLibrary == nullptr) return std::nullopt;
  bool complete = true;
  const auto look_up = [&]<class Function>(Function*& function, const std::string& name) {
    function = reinterpret_cast<Function*>(::dlsym(kLibrary, name.c_str()));
    complete = complete && function != nullptr;
  };
  const auto constant = [&](const char* name) {
    int (*get)() = nullptr;
    look_up(get, std::string("aoti_torch_") + name);
    return get == nullptr ? 0 : get();
  };

  TorchCApi c_api;
  look_up(c_api.empty_strided_, "aoti_torch_empty_strided");
  look_up(c_api.reinterpret_, "aoti_torch__reinterpret_tensor");
  look_up(c_api.data_of_, "aoti_torch_get_data_ptr");
  look_up(c_api.release_, "aoti_torch_delete_tensor_object");
  look_up(c_api.offset_of_, "aoti_torch_get_storage_offset");
  // Unlike the others these are not stable, but their names have their parameters: one tensor, by reference.
  look_up(c_api.wrap_, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  look_up(c_api.is_neg_, "_ZN2at6native6is_negERKNS_6TensorE");
  look_up(c_api.is_inference_, "_ZN2at6native12is_inferenceERKNS_6TensorE");
  look_up(c_api.bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
  c_api.dtypes_ = {constant("dtype_bfloat16"),      constant("dtype_float16"), constant("dtype_float32"),
                   constant("dtype_float8_e4m3fn"), constant("dtype_int32"),   constant("dtype_int64"),
                   constant("dtype_uint8"),         constant("dtype_bool")};
  c_api.devices_ = {constant("device_type_cpu"), constant("device_type_cuda")};
  return complete ? std::optional(c_api) : std::nullopt;
}

nb::object TorchCApi::empty_like(Tensor& like, bool as_bool, std::shared_ptr<void>& kept) const {
  // On CPUs this function skips the fill that deterministic mode promises.
  static const nb::handle kIsDeterministic =
      nb::getattr(nb::module_::import_("torch._C"), "_get_deterministic_algorithms").release();
  if (!like.device.is_cuda() && nb::cast<bool>(kIsDeterministic())) return {};
  Handle made = nullptr;
  if (empty_strided_(like.dims, like.shape.data(), like.strides.data(),
                     as_bool ? dtypes_.back() : dtypes_.at(static_cast<int>(like.dtype)),
                     devices_.at(like.device.is_cuda() ? 1 : 0), std::max(like.device.cuda_index, 0),
                     &made) != 0)
    return {};
  kept.reset(made, release_);
  return data_of_(made, &like.data) == 0 ? nb::steal(wrap_(made)) : nb::object();
}

nb::object TorchCApi::part_of(const std::shared_ptr<void>& kept, const Tensor& part,
                              std::int64_t offset) const {
  Handle made = nullptr;
  if (reinterpret_(kept.get(), part.dims, part.shape.data(), part.strides.data(), offset, &made) != 0)
    return {};
  const std::unique_ptr<void, int (*)(Handle)> released(made, release_);
  return nb::steal(wrap_(made));
}

bool TorchCApi::knows_objects() const {
  Tensor like = Tensor::view(nullptr, DType::kUInt8, {0});
  std::shared_ptr<void> kept;
  const nb::object probe = empty_like(like, false, kept);
  return probe.is_valid() && *static_cast<void**>(handle_of(probe)) == *static_cast<void**>(kept.get());
}

bool TorchCApi::holds_values(nb::handle tensor, const Tensor& view) const {
  constexpr std::intptr_t kLowAddresses = std::intptr_t{1} << 40;  // more than any offset into a storage
  if (is_neg_(handle_of(tensor))) return false;
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  if (address == 0 || address >= kLowAddresses) return true;
  std::int64_t offset = 0;
  return offset_of_(handle_of(tensor), &offset) == 0 &&
         (offset == 0 || address != offset * size_of(view.dtype));
}

void TorchCApi::bump_version(nb::handle tensor) const {
  if (!is_inference_(handle_of(tensor))) bump_version_(handle_of(tensor));
}

}  // namespace ferry
