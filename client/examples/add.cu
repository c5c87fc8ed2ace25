// Needs no CUDA header, so clang alone makes PTX of it:
//   clang -S -O2 -xcuda --cuda-device-only --cuda-gpu-arch=sm_60 -nocudainc -nocudalib
//       add.cu -o add.ptx
//   gpuopsctl launch add.ptx add --grid 1 --block 1 1.5 2.25 out:f32:1=-
__attribute__((global)) void add(float a, float b, float *c) {
    *c = a + b;
}
