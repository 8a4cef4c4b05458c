import sys
import threading

from samestep.instances import instances_of


class Animal:
    pass


class Dog(Animal):
    pass


def test_instances_of_subclasses_are_found():
    made = [Animal(), Dog()]
    assert {id(entry) for entry in instances_of(Animal)} == {id(entry) for entry in made}


def test_a_thread_that_builds_tuples_is_not_harmed():
    done, errors = threading.Event(), []

    def build():
        try:
            while not done.is_set():
                tuple([number] for number in range(5000))
        except SystemError as error:
            errors.append(error)

    thread, interval = threading.Thread(target=build), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(10):
            instances_of(Animal)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert errors == []
