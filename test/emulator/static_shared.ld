/* Gathers every static __shared__ variable, by the tag that language.hpp gives its symbol. */
SECTIONS {
  .static_shared (NOLOAD) : ALIGN(1024) {
    emulator_static_shared_begin = .;
    *(.bss.*B6shared*)
    emulator_static_shared_end = .;
  }
}
INSERT BEFORE .bss;
