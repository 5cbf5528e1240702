from kit.course.exercise import Exercise

EXERCISES: tuple[Exercise, ...] = ()
