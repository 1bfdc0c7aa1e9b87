// Command killer traces a process, and sends it SIGKILL on the way into its Nth
// system call that changes files, mounts or loop devices:
//
//	killer PID N
//
// It prints "armed" once it counts, then each such call, and "killed". It is a
// program of its own because a parent's wait would swallow the tracer's events.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

func main() {
	runtime.LockOSThread() // a tracer is one thread
	pid, pidErr := strconv.Atoi(os.Args[1])
	steps, stepsErr := strconv.Atoi(os.Args[2])
	if err := errors.Join(pidErr, stepsErr); err != nil {
		log.Fatal(err)
	}
	if err := attach(pid); err != nil {
		log.Fatal(err)
	}
	fmt.Println("armed")
	for {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-1, &status, unix.WALL, nil)
		if errors.Is(err, unix.ECHILD) {
			return
		} else if err != nil || !status.Stopped() {
			continue
		}
		signal := 0
		switch {
		case status.StopSignal() == unix.SIGTRAP|0x80:
			if name := changeEntered(thread); name != "" {
				fmt.Println(name)
				if steps--; steps == 0 {
					fmt.Println("killed")
					_ = unix.Kill(pid, unix.SIGKILL) // the test waits for its end
					return
				}
			}
		case status>>16 == 0: // a signal, and no event of ptrace's
			signal = int(status.StopSignal())
		}
		_ = unix.PtraceSyscall(thread, signal) // it may have been killed
	}
}

// attach stops every thread, and so has all later ones traced too.
func attach(pid int) error {
	seized := map[int]bool{}
	for found := true; found; {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		if err != nil {
			return err
		}
		found = false
		for _, entry := range threads {
			thread, _ := strconv.Atoi(entry.Name()) // they are all numbers
			if seized[thread] {
				continue
			}
			seized[thread], found = true, true
			_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SEIZE, uintptr(thread), 0, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_TRACECLONE, 0, 0)
			// Any other thread may have ended, or be traced since its birth.
			if errno != 0 && thread == pid {
				return fmt.Errorf("cannot trace: %w", errno)
			}
			_ = unix.PtraceInterrupt(thread)
		}
	}
	return nil
}

var changes = map[uint64]string{
	unix.SYS_MKDIRAT: "mkdir", unix.SYS_MKNODAT: "mknod", unix.SYS_UNLINKAT: "unlink", unix.SYS_RENAMEAT: "rename", unix.SYS_RENAMEAT2: "rename",
	unix.SYS_LINKAT: "link", unix.SYS_SYMLINKAT: "symlink", unix.SYS_FCHMODAT: "chmod", unix.SYS_FCHMODAT2: "chmod", unix.SYS_FCHMOD: "chmod",
	unix.SYS_FCHOWNAT: "chown", unix.SYS_FCHOWN: "chown", unix.SYS_UTIMENSAT: "utimes", unix.SYS_FALLOCATE: "fallocate",
	unix.SYS_FTRUNCATE: "truncate", unix.SYS_COPY_FILE_RANGE: "copy", unix.SYS_FSYNC: "fsync", unix.SYS_FLOCK: "flock",
	unix.SYS_FSOPEN: "fsopen", unix.SYS_FSMOUNT: "fsmount", unix.SYS_OPEN_TREE: "open_tree", unix.SYS_MOUNT_SETATTR: "mount_setattr",
	unix.SYS_MOVE_MOUNT: "move_mount", unix.SYS_MOUNT: "mount", unix.SYS_UMOUNT2: "umount", unix.SYS_IOCTL: "ioctl",
	unix.SYS_WAITID: "wait for a program",
}

// changeEntered names the call that the thread is entering, if it is a change.
func changeEntered(thread int) string {
	var call struct { // struct ptrace_syscall_info
		op     uint8
		_      [23]byte
		number uint64
		args   [6]uint64
	}
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(thread), unsafe.Sizeof(call), uintptr(unsafe.Pointer(&call)), 0, 0)
	if errno != 0 || call.op != unix.PTRACE_SYSCALL_INFO_ENTRY {
		return ""
	}
	switch call.number {
	case unix.SYS_OPENAT:
		if call.args[2]&(unix.O_CREAT|unix.O_TRUNC) != 0 {
			return "create"
		}
	case unix.SYS_WRITE, unix.SYS_PWRITE64:
		// Sockets, pipes and eventfds have no path.
		if name, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", thread, call.args[0])); filepath.IsAbs(name) {
			return "write"
		}
	}
	return changes[call.number]
}
