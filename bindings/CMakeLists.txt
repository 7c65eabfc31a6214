find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS buffer_calls.cc call.cc constants.cc extras.cc module.cc
                    plain_calls.cc reports.cc segments.cc tensor_adapter.cc tensor_reader.cc torch_c_api.cc)
target_link_libraries(_native PRIVATE ferry ${CMAKE_DL_LIBS})
# PyTorch brings a CUDA runtime of its own, and neither may take the other's symbols.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION ferry)
