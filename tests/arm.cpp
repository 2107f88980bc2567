// The Arm half of arm.py. Each line of its input names a function to call, with three addresses in shared memory.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

struct Returned {
  int64_t first, second;
};

static int parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  const int64_t each = (end - begin + 1) / 2;
  std::vector<std::thread> threads;
  for (; begin < end; begin += each) threads.emplace_back(body, begin, std::min(begin + each, end), context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  const void* shared = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::cout << reinterpret_cast<uintptr_t>(shared) << std::endl;

  std::string name, path;
  for (uintptr_t a, b, c; std::cin >> name >> a >> b >> c >> std::ws && std::getline(std::cin, path);) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    void* function = library ? dlsym(library, name.c_str()) : nullptr;
    if (!function) return std::cerr << dlerror() << std::endl, 1;
    *static_cast<decltype(&parallel_for)*>(dlsym(library, "agspeed_parallel_for")) = parallel_for;
    const Returned returned = reinterpret_cast<Returned (*)(uintptr_t, uintptr_t, uintptr_t)>(function)(a, b, c);
    std::cout << returned.first << ' ' << returned.second << std::endl;
  }
}
