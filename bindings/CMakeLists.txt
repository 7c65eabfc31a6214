find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# DLPack's authors publish its header on PyPI in this package. Nothing else of it is used.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(
  _native STABLE_ABI NB_SUPPRESS_WARNINGS call_launch.cc calls.cc constants.cc deep_ep/buffer_calls.cc extras.cc
  module.cc reports.cc segments.cc tensor_adapter.cc tensor_reader.cc torch_c_api.cc)
target_include_directories(_native PRIVATE .)
target_include_directories(_native SYSTEM PRIVATE ${tvm_ffi_ROOT}/include)
target_link_libraries(_native PRIVATE ferry ${CMAKE_DL_LIBS})
# PyTorch brings a CUDA runtime of its own, and neither may take the other's symbols.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION ferry)
