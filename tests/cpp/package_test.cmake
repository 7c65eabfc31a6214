# Installs BUILD under SCRATCH, builds EXAMPLE against that alone, and runs it as one rank and as three.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# Commands in one `execute_process` run at once, each with its output piped to the next.
function(run_ranks size)
  string(RANDOM LENGTH 16 job)
  math(EXPR last "${size} - 1")
  foreach(rank RANGE ${last})
    list(APPEND commands COMMAND ${CMAKE_COMMAND} -E env FERRY_JOB=${job} FERRY_RANK=${rank}
         FERRY_WORLD_SIZE=${size} FERRY_TIMEOUT=60 sh -c "\"$0\" >&2" ${SCRATCH}/build/round_trip)
  endforeach()
  execute_process(${commands} RESULTS_VARIABLE codes ERROR_VARIABLE output)
  string(REGEX MATCHALL "of ${size}: OK" right "${output}")
  list(LENGTH right right)
  if(NOT right EQUAL size OR codes MATCHES "[^0;]")
    message(FATAL_ERROR "${right} of ${size} ranks were right; exit codes ${codes}:\n${output}")
  endif()
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
run(${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${SCRATCH}/staged)
# A package that names its own prefix breaks here.
file(RENAME ${SCRATCH}/staged ${SCRATCH}/prefix)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${SCRATCH}/build -DCMAKE_PREFIX_PATH=${SCRATCH}/prefix
    -DCMAKE_CXX_COMPILER=${COMPILER})
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)
run_ranks(1)
run_ranks(3)
file(REMOVE_RECURSE ${SCRATCH})
