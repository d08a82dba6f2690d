# Installs dlrt's own source, which `dlrt aws up` sends for the workers to build. So they run the
# version that submits their jobs, wherever that was installed from.
set(folders bindings cmake cpp deploy examples python)
list(TRANSFORM folders REPLACE "(.+)" "${source}/\\1/*")
file(GLOB_RECURSE files RELATIVE "${source}" ${folders})
list(FILTER files EXCLUDE REGEX "(^|/)\\.|__pycache__")
# Whatever an example has written beside itself stays here.
list(FILTER files INCLUDE REGEX
     "^(cmake|cpp|deploy|python)/|\\.(cpp|h|py)$|/CMakeLists\\.txt$")
set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share")
file(MAKE_DIRECTORY "${folder}")
execute_process(COMMAND "${CMAKE_COMMAND}" -E tar czf "${folder}/source.tar.gz" --mtime=2020-01-01
                        -- CMakeLists.txt README.md pyproject.toml ${files}
                WORKING_DIRECTORY "${source}" COMMAND_ERROR_IS_FATAL ANY)
