// Package assemble turns a volume's plan into one mount on its target. That is
// the only mount that stays, so the mount table grows by one for each volume.
package assemble

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/inline-csi/inline-csi/pkg/internal/budget"
	"github.com/inline-csi/inline-csi/pkg/internal/cache"
	"github.com/inline-csi/inline-csi/pkg/internal/datalink"
	"github.com/inline-csi/inline-csi/pkg/internal/kubeletdir"
	"github.com/inline-csi/inline-csi/pkg/internal/mount"
	"github.com/inline-csi/inline-csi/pkg/internal/probe"
	"github.com/inline-csi/inline-csi/pkg/internal/record"
	"github.com/inline-csi/inline-csi/pkg/volume"
)

// NoGroup is the Group of a pod without an fsGroup, as chown(2) spells it.
const NoGroup = -1

// Volume is all that it takes to make a mount.
type Volume struct {
	Folder   record.Folder
	Target   kubeletdir.Target
	Plan     record.Plan
	Files    datalink.FileSet
	ReadOnly bool
	Group    int
}

// Assembler has what volumes are made from.
type Assembler struct {
	Dir kubeletdir.Dir
	// HostRoot is where this process sees the node's root folder.
	HostRoot string
	Cache    *cache.Cache
	Ledger   *budget.Ledger
}

// Build makes the volume's mount, complete but not attached. It reuses the data
// that the volume's folder has, and never destroys any.
func (a Assembler) Build(ctx context.Context, v Volume) (built *mount.Detached, err error) {
	switch {
	case v.Plan.HostFolder != "":
		built, err = a.hostFolder(v.Plan.HostFolder)
	case v.Plan.Files:
		built, err = files(v.Files)
	case v.Plan.Entry != "":
		built, err = a.cached(ctx, v)
	default:
		built, err = a.space(ctx, v, func(dir string) error { return openUp(dir, v) })
	}
	if err != nil {
		return nil, err
	}
	if readOnly := v.ReadOnly || !v.Plan.Space.Exists(); readOnly || v.Plan.NoExec {
		if err := built.Restrict(readOnly, v.Plan.NoExec); err != nil {
			built.Close()
			return nil, err
		}
	}
	return built, nil
}

// Refresh switches a mounted volume to new content, unless it shows that already.
func (a Assembler) Refresh(ctx context.Context, v Volume) (changed bool, err error) {
	if v.Plan.Files {
		if v.Files.ShownIn(v.Target.Path) {
			return false, nil
		}
		return true, swapFiles(v.Files, v.Target.Path)
	}
	if trees := a.Trees(v.Folder, v.Target); trees.Shows(label(v.Plan)) {
		return false, trees.Tidy() // a crash may have left stale links
	}
	tree, err := a.openEntry(v.Plan)
	if err != nil {
		return false, err
	}
	defer tree.Close()
	return true, a.swapTree(ctx, v, tree)
}

// Trees is where a volume shows cached content that refreshes.
func (a Assembler) Trees(folder record.Folder, target kubeletdir.Target) datalink.Trees {
	return datalink.Trees{Root: folder.Live(), Bound: a.Dir.SubPaths(target)}
}

func (a Assembler) swapTree(ctx context.Context, v Volume, tree *os.File) error {
	// The files are shared with the cache, but the folders take space again.
	info, _ := a.Cache.Workspace(v.Folder.ID).Hold(v.Plan.Entry)
	done, err := a.Ledger.Allocating(info.FolderBytes)
	if err != nil {
		return err
	}
	defer done()
	return a.Trees(v.Folder, v.Target).Swap(ctx, pathOf(tree), label(v.Plan))
}

func (a Assembler) hostFolder(path string) (*mount.Detached, error) {
	folder, err := probe.Run(path, func() (*os.File, error) { return mount.OpenIn(a.HostRoot, path) })
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, volume.Errorf(volume.ErrNotFound, "this node has no folder %s: start what provides it", path)
	}
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return mount.Clone(pathOf(folder))
}

func (a Assembler) cached(ctx context.Context, v Volume) (*mount.Detached, error) {
	tree, err := a.openEntry(v.Plan)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	if err := a.Cache.Reference(v.Plan.Entry, v.Folder.Reference()); err != nil {
		return nil, err
	}
	switch {
	case v.Plan.Space.Exists():
		return a.overlay(ctx, v, pathOf(tree))
	case v.Plan.Refresh > 0:
		// Always anew: a power loss may have damaged the generation that is there.
		if err := a.swapTree(ctx, v, tree); err != nil {
			return nil, err
		}
		return mount.Clone(v.Folder.Live())
	}
	return mount.Clone(pathOf(tree))
}

func (a Assembler) openEntry(plan record.Plan) (*os.File, error) {
	tree, err := mount.OpenIn(a.Cache.Tree(plan.Entry), plan.Path)
	for _, notAFolder := range []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG} {
		if errors.Is(err, notAFolder) {
			return nil, volume.Errorf(volume.ErrInvalid, "path %q is not a folder in the content: %w", plan.Path, notAFolder)
		}
	}
	return tree, err
}

// label identifies the tree that a generation was made from.
func label(plan record.Plan) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(plan.Entry+"/"+plan.Path)))
}

func files(set datalink.FileSet) (*mount.Detached, error) {
	options := []string{"source=tmpfs", "mode=0755", "size=" + strconv.Itoa(datalink.FilesBytes()), "nr_inodes=" + strconv.Itoa(datalink.FilesInodes)}
	memory, err := mount.New("tmpfs", append(options, "noswap")...)
	if err != nil { // noswap needs Linux 6.4, and real root
		if memory, err = mount.New("tmpfs", options...); err != nil {
			return nil, err
		}
	}
	if err := set.Swap(memory.Path()); err != nil {
		memory.Close()
		return nil, err
	}
	return memory, nil
}

// swapFiles writes through a clone, so that the pod's mount stays read-only.
func swapFiles(set datalink.FileSet, target string) error {
	clone, err := mount.Clone(target)
	if err != nil {
		return err
	}
	defer clone.Close()
	var stat unix.Statfs_t
	if err := unix.Statfs(clone.Path(), &stat); err != nil || stat.Type != unix.TMPFS_MAGIC || stat.Files != datalink.FilesInodes {
		return errors.Join(errors.New("the target is not the volume's tmpfs"), err)
	}
	if err := clone.AllowWrites(); err != nil {
		return err
	}
	return set.Swap(clone.Path())
}

func pathOf(folder *os.File) string { return mount.FDPath(int(folder.Fd())) }
