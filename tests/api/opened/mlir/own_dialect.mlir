func.func @main(%image: !course.image<8, 8>) -> !course.image<8, 8> {
  %unused = arith.constant 1 : i32
  %blurred = "course.blur"(%image) {radius = 2 : i32} : (!course.image<8, 8>) -> !course.image<8, 8>
  %result = "course.repeat"(%blurred) ({
  ^bb0(%pass: index, %current: !course.image<8, 8>):
    %mixed = "course.mix"(%current, %image) : (!course.image<8, 8>, !course.image<8, 8>) -> !course.image<8, 8>
    "course.yield"(%mixed) : (!course.image<8, 8>) -> ()
  }) {times = 3 : i32} : (!course.image<8, 8>) -> !course.image<8, 8>
  return %result : !course.image<8, 8>
}
