// Every operator in one file, for the compilers, standards and architectures that the project's own build leaves out.
#include <tileweld/dilated_conv.cuh>
#include <tileweld/fft_conv.cuh>
#include <tileweld/gru.cuh>
#include <tileweld/hyena.cuh>
#include <tileweld/ode.cuh>
#include <tileweld/triangle.cuh>

template class tileweld::dilated_conv<__nv_bfloat16>;
template class tileweld::dilated_conv_stack<__nv_bfloat16>;
template class tileweld::fft_conv<__nv_bfloat16>;
template class tileweld::gru<__nv_bfloat16>;
template class tileweld::hyena<__nv_bfloat16>;
template class tileweld::ode<__nv_bfloat16>;
template class tileweld::triangle<__nv_bfloat16>;
