// The stand-in's nodes and /proc files. Each of QEMU's "pci-testdev" functions is a GPU.
#include "gpu.h"

#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

char *gpu_version = "580.142";
module_param_named(version, gpu_version, charp, 0444);
module_param_named(last_closer, gpu_last_closer, int, 0444);

static u32 ids[GPUS];

// The calls since their file was last opened for writing, as far as there is room.
static struct {
	u32 number, subcommand, status;
} calls[1 << 16];
static size_t call_count;

unsigned int gpu_branch(void)
{
	return simple_strtoul(gpu_version, NULL, 10);
}

u32 gpu_id(unsigned int gpu)
{
	return ids[gpu];
}

void gpu_log_call(u32 number, u32 subcommand, u32 status)
{
	if (call_count < ARRAY_SIZE(calls))
		calls[call_count++] = (typeof(calls[0])){number, subcommand, status};
}

// The other nodes do nothing, and only for the process that opened them if they are gdrdrv's.
static long serve_any(struct file *file, unsigned int request, unsigned long address)
{
	guard(mutex)(&gpu_lock);
	atomic_long_inc(&gpu_requests_served);
	gpu_log_call(request, 0, NV_OK);
	return 0;
}

static int note_opener(struct inode *inode, struct file *file)
{
	file->private_data = (void *)(long)current->tgid;
	return 0;
}

static long serve_opener(struct file *file, unsigned int request, unsigned long address)
{
	return (long)file->private_data == current->tgid ? 0 : -EACCES;
}

static const struct file_operations plain = {.owner = THIS_MODULE, .unlocked_ioctl = serve_any};
static const struct file_operations private = {
	.owner = THIS_MODULE, .open = note_opener, .unlocked_ioctl = serve_opener};

static struct family {
	const char *name;
	const struct file_operations *operations;
	struct {
		const char *name;
		unsigned int minor;
	} nodes[5];
	int major;
} families[] = {
	{"nvidia",
	 &gpu_operations,
	 {{"nvidia0", 0}, {"nvidia1", 1}, {"nvidia-modeset", 254}, {"nvidiactl", CONTROL_MINOR}},
	 GPU_MAJOR},
	{"nvidia-uvm", &plain, {{"nvidia-uvm", 0}, {"nvidia-uvm-tools", 1}}},
	{"nvidia-nvswitch", &plain, {{"nvidia-nvswitchctl", 255}}},
	{"nvidia-caps",
	 &plain,
	 {{"nvidia-caps/nvidia-cap1", 1},
	  {"nvidia-caps/nvidia-cap2", 2},
	  {"nvidia-caps/nvidia-cap3", 3},
	  {"nvidia-caps/nvidia-cap138", 138}}},
	{"nvidia-caps-imex-channels",
	 &plain,
	 {{"nvidia-caps-imex-channels/channel0", 0}, {"nvidia-caps-imex-channels/channel1", 1}}},
	{"nvidia-fs", &private, {{"nvidia-fs0", 0}}},
	{"gdrdrv", &private, {{"gdrdrv", 0}}},
};

static char *open_to_all(const struct device *device, umode_t *mode)
{
	if (mode)
		*mode = 0666;
	return NULL;
}

static const struct class node_class = {.name = "standin_gpu", .devnode = open_to_all};

static int show_text(struct seq_file *file, void *unused)
{
	seq_puts(file, file->private);
	return 0;
}

static int show_version(struct seq_file *file, void *unused)
{
	seq_printf(file,
		   "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  %s  Release Build\n",
		   gpu_version);
	return 0;
}

static int show_information(struct seq_file *file, void *unused)
{
	int index = (long)file->private;

	seq_printf(file, "Model: \t\t Stand-in\nGPU UUID: \t " GPU_UUID "\n", index);
	seq_printf(file, "Device Minor: \t %d\n", gpu_minor(index));
	return 0;
}

static int show_counts(struct seq_file *file, void *unused)
{
	seq_printf(file, "%ld %ld\n", atomic_long_read(&gpu_bytes_allocated),
		   atomic_long_read(&gpu_requests_served));
	return 0;
}

static int show_calls(struct seq_file *file, void *unused)
{
	guard(mutex)(&gpu_lock);
	for (size_t i = 0; i < call_count; i++)
		seq_printf(file, "%x %x %x\n", calls[i].number, calls[i].subcommand,
			   calls[i].status);
	return 0;
}

static int open_calls(struct inode *inode, struct file *file)
{
	guard(mutex)(&gpu_lock);
	if (file->f_mode & FMODE_WRITE)
		call_count = 0;
	return single_open_size(file, show_calls, NULL, 28 * call_count + 1);
}

static const struct proc_ops calls_operations = {
	.proc_open = open_calls, .proc_read = seq_read, .proc_release = single_release};

static void make_proc_files(void)
{
	struct proc_dir_entry *top = proc_mkdir("driver/nvidia", NULL);
	struct proc_dir_entry *gpus = proc_mkdir("gpus", top);
	struct pci_dev *function = NULL;

	proc_create_single("version", 0444, top, show_version);
	proc_create_single("standin", 0444, top, show_counts);
	proc_create_single("objects", 0444, top, gpu_show_objects);
	proc_create("calls", 0666, top, &calls_operations);
	proc_create_single_data("params", 0444, top, show_text,
				"ModifyDeviceFiles: 1\nDeviceFileMode: 438\n");
	for (long index = 0; (function = pci_get_device(0x1b36, 0x0005, function)); index++) {
		ids[index % GPUS] = function->bus->number << 8;
		proc_create_single_data("information", 0444, proc_mkdir(pci_name(function), gpus),
					show_information, (void *)index);
	}
	proc_create_single_data("mig-minors", 0444, proc_mkdir("driver/nvidia-caps", NULL),
				show_text,
				"config 1\nmonitor 2\ngpu0/gi0/access 3\ngpu1/gi0/access 138\n");
	proc_create_single_data("devcount", 0444, proc_mkdir("driver/nvidia-fs", NULL), show_text,
				"1\n");
}

static int __init start(void)
{
	int error = class_register(&node_class);

	if (error)
		return error;
	for (struct family *one = families; one < families + ARRAY_SIZE(families); one++) {
		one->major = register_chrdev(one->major, one->name, one->operations) ?: one->major;
		for (int i = 0; one->major > 0 && one->nodes[i].name; i++)
			device_create(&node_class, NULL, MKDEV(one->major, one->nodes[i].minor),
				      NULL, "%s", one->nodes[i].name);
	}
	make_proc_files();
	return 0;
}

static void __exit stop(void)
{
	remove_proc_subtree("driver/nvidia", NULL);
	remove_proc_subtree("driver/nvidia-caps", NULL);
	remove_proc_subtree("driver/nvidia-fs", NULL);
	for (struct family *one = families; one < families + ARRAY_SIZE(families); one++) {
		for (int i = 0; one->major > 0 && one->nodes[i].name; i++)
			device_destroy(&node_class, MKDEV(one->major, one->nodes[i].minor));
		if (one->major > 0)
			unregister_chrdev(one->major, one->name);
	}
	class_unregister(&node_class);
}

module_init(start);
module_exit(stop);
MODULE_DESCRIPTION("rdmashim's stand-in for the NVIDIA driver");
MODULE_LICENSE("Dual MIT/GPL");
