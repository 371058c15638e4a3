// Calls program.cu twice in one process, from two shared libraries that were built for different architectures.
int first_main();
int second_main();

int main() { return first_main() + second_main(); }
