// Runs a block of a HIP kernel on the CPU, at any wave size. Each thread is a fiber that runs until it must wait.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
using std::max, std::min;

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ thread_local

constexpr int FIBERS = 256;
struct { unsigned x; } threadIdx, blockIdx;
thread_local float scores[12288];
static ucontext_t scheduler, fibers[FIBERS];
static std::function<void()> kernel;
static int finished;

struct Barrier {
  int waiting = 0, turn = 0;
  void wait(int threads) {
    int mine = turn;
    if (++waiting == threads) waiting = 0, ++turn;
    while (turn == mine) swapcontext(&fibers[threadIdx.x], &scheduler);
  }
};

static void __syncthreads() {
  static Barrier block;
  block.wait(FIBERS);
}

static float __shfl(float x, int lane, int width) {
  static Barrier waves[FIBERS / WAVE];
  static float values[2][FIBERS];
  Barrier& wave = waves[threadIdx.x / WAVE];
  float* now = values[wave.turn % 2];
  now[threadIdx.x] = x;
  wave.wait(WAVE);
  return now[threadIdx.x / width * width + lane % width];
}

static float __int_as_float(unsigned bits) {
  float x;
  return *static_cast<float*>(memcpy(&x, &bits, 4));
}

static void run_block(int block) {
  static char stacks[FIBERS][1 << 16];
  static bool done[FIBERS];
  blockIdx.x = block, finished = 0;
  for (int i = 0; i < FIBERS; ++i) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, fibers[i].uc_link = &scheduler, done[i] = false;
    makecontext(&fibers[i], [] { kernel(), done[threadIdx.x] = true, ++finished; }, 0);
  }
  while (finished < FIBERS)
    for (threadIdx.x = 0; threadIdx.x < FIBERS; ++threadIdx.x)
      if (!done[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
}

#include "attention_ladder.cu"

extern "C" void launch(int blocks, float** x, int* n, double scale) {
  kernel = [=] {
    attention_ladder(x[0], x[1], x[2], x[3], (int*)x[4], x[5], x[6], n[0], n[1], n[2], n[3], n[4], n[5], n[6], scale);
  };
  for (int block = 0; block < blocks; ++block) run_block(block);
}
