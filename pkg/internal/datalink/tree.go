package datalink

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// TreeGrace is how long a replaced tree stays for readers that are inside it.
const TreeGrace = 2 * time.Minute

// ShowsTree reports whether the current generation has this label.
func ShowsTree(root, label string) bool { return strings.HasSuffix(current(root), "_"+label) }

// SwapTree switches to an immutable tree on the same file system. It makes hard
// links, since a running container would not see a new mount.
func SwapTree(root, tree, label string) error {
	if err := errors.Join(os.MkdirAll(root, 0o755), os.Chmod(root, 0o755)); err != nil {
		return err
	}
	return swap(root, "_"+label, TreeGrace, func(dir string) error { return linkTree(tree+"/.", dir) })
}

func linkTree(from, to string) error {
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	for _, entry := range entries {
		source, link := from+"/"+entry.Name(), to+"/"+entry.Name()
		if entry.IsDir() {
			err = linkTree(source, link)
		} else if err = os.Link(source, link); errors.Is(err, unix.EMLINK) && entry.Type().IsRegular() {
			err = copyFile(source, link)
		}
		if err != nil {
			return err
		}
	}
	return copyOwnerAndMode(from, to)
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	file, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, source)
	return errors.Join(err, file.Close(), copyOwnerAndMode(from, to))
}

func copyOwnerAndMode(from, to string) error {
	info, err := os.Lstat(from)
	if err != nil {
		return err
	}
	stat := info.Sys().(*syscall.Stat_t)
	return errors.Join(os.Lchown(to, int(stat.Uid), int(stat.Gid)), os.Chmod(to, info.Mode()&^fs.ModeType))
}
